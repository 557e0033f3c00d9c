import nextbest


def test_the_command_and_the_package_give_one_version(command):
    assert command("--version").stdout == f"nextbest {nextbest.__version__}\n"
    assert nextbest.__version__[0].isdigit()
