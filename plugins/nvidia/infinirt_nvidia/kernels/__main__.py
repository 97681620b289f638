"""Builds the .ptx beside each of the plugin's .cu files."""

from infinirt_nvidia.kernels import FOLDER, generate

for source in FOLDER.glob("*.cu"):
    source.with_suffix(".ptx").write_text(generate(source))
