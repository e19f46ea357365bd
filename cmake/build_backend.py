"""scikit-build-core's build back end, with the choices of gpu_build.py."""

from scikit_build_core import build
from scikit_build_core.build import (  # noqa: F401
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

import gpu_build

Settings = dict[str, str | list[str]] | None


def with_definitions(settings: Settings) -> Settings:
    ours = {f"cmake.define.{name}": value for name, value in gpu_build.cmake_definitions().items()}
    return {**ours, **(settings or {})}


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + gpu_build.requirements()


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + gpu_build.requirements()


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return build.build_wheel(wheel_directory, with_definitions(config_settings), metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    settings = with_definitions(config_settings)
    return build.build_editable(wheel_directory, settings, metadata_directory)
