"""Why a policy decided as it did: Shapley values, and small trees as words or SQL."""
