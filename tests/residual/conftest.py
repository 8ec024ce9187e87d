from tests.preferring_hopper import backend, kernels, pytest_runtest_call  # noqa: F401
