"""`pytest --hypothesis-profile long` makes every test that repeats something run for minutes."""


def is_long(config):
    return config.getoption("--hypothesis-profile") == "long"
