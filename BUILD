exports_files([
    "LICENSE",
    "README.md",
])
