"""Builds the c10d backend with g++ alone, against the installed PyTorch and Cohort."""

import sys
import tempfile
from pathlib import Path

from setuptools import setup

try:
    import torch
    from cohort._torch_versions import check_version
    from torch.utils.cpp_extension import BuildExtension, CppExtension

    import cohort
except ImportError as error:
    sys.exit(f"{error}: install torch and cohort first, and give pip --no-build-isolation")

try:
    check_version(str(torch.__version__))
except ImportError as error:
    sys.exit(str(error))

package = Path(cohort.__file__).parent
# The source may lie in site-packages, and an old build there would be for another PyTorch.
scratch = tempfile.TemporaryDirectory()
setup(
    version=cohort.version(),
    install_requires=[f"cohort>={cohort.version()}"],
    py_modules=[],
    ext_modules=[
        CppExtension(
            "cohort_torch",
            # One translation unit, since PyTorch's headers are most of the build's time.
            sources=["module.cpp"],
            include_dirs=[str(package / "include")],
            # No run path to it: cohort.torch has loaded the library before it imports this.
            extra_objects=[str(package / "lib/libcohort.so")],
            define_macros=[("COHORT_TORCH_VERSION", f'"{torch.__version__}"')],
            extra_compile_args=["-O1", "-g0", "-fvisibility=hidden"],
            libraries=["dl"],
        )
    ],
    options={"build": {"build_base": scratch.name}, "egg_info": {"egg_base": scratch.name}},
    cmdclass={"build_ext": BuildExtension.with_options(use_ninja=False)},
)
