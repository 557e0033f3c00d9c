"""Why a policy chose as it did, in the columns of the user's table."""
