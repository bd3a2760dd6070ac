import tomllib

from tests.live import ROOT


def test_the_light_build_has_the_version_code_and_dependency_bounds_of_the_full_build():
    full, light = (tomllib.loads((ROOT / path).read_text()) for path in ("pyproject.toml", "light/pyproject.toml"))
    assert light["project"]["version"] == full["project"]["version"] + "+light"
    assert set(light["project"]["dependencies"]) < set(full["project"]["dependencies"])
    for key in ("name", "license", "requires-python", "scripts"):
        assert light["project"][key] == full["project"][key]
    full_wheel, light_wheel = (build["tool"]["hatch"]["build"]["targets"]["wheel"] for build in (full, light))
    assert set(full_wheel["packages"]) <= set(light_wheel["force-include"].values())
