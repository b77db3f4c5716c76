from tests.fit.conftest import quick_fits  # noqa: F401
