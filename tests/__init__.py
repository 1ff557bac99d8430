import pytest

pytest.register_assert_rewrite("tests.oracle", "tests.helpers")
