# shellcheck shell=bash
# The Python package, as its users install it. PYTEST_ADDOPTS=--slow adds Inductor and the models.

stage_wheel() {
    local root=$PWD wheel
    need_system cc gcc
    need_system strip binutils
    need_component clippy clippy
    need_pypi
    need_conda torchrun 'pytorch=*=cpu_generic*'
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT

    PYO3_NO_PYTHON=1 cargo clippy --locked -p oxccl-python -- -D warnings
    pip wheel --quiet --disable-pip-version-check --wheel-dir "$scratch" .
    cd "$scratch" || return
    wheel=$(echo "$scratch"/oxccl-*-cp311-abi3-manylinux_*.whl)
    echo "$(basename "$wheel") has $(stat -c %s "$wheel") bytes"
    (($(stat -c %s "$wheel") < 3600000)) || die "the wheel is over 3.6 MB"
    (check_wheel_alone "$root" "$wheel")
    check_wheel_with_pytorch "$root" "$wheel"
}

# install_wheel ENVIRONMENT REQUIREMENT...
install_wheel() {
    pip --python "$1/bin/python" install --quiet --disable-pip-version-check --no-compile "${@:2}"
}

# check_wheel_alone ROOT WHEEL: with no other package.
check_wheel_alone() {
    local include library
    python3 -m venv --without-pip clean
    install_wheel clean --no-index "$2"
    PATH=$PWD/clean/bin:$PATH
    timeout 120 oxccl run -n 2 -- python "$1/examples/python/all_reduce.py" | grep 'rank 1: 1 + ... + 2 = 3'
    timeout 120 oxccl run -n 2 -- python "$1/bindings/python/tests/beside_libccl.py"

    include=$(python -c 'import oxccl; print(oxccl.include_dir())')
    library=$(python -c 'import oxccl; print(oxccl.library_dir())')
    [[ -f $library/../py.typed && -f $library/../_native.pyi ]] || die "the wheel has no types"
    compgen -G "$library/../../oxccl-*.dist-info/extra_metadata/licences/pyo3-*" >/dev/null ||
        die "the wheel lacks its dependencies' licences"
    cc "$1/examples/c/all_reduce.c" -I "$include" -L "$library" -Wl,-rpath,"$library" -lccl -o from_c
    timeout 120 oxccl run -n 2 -- ./from_c
}

# check_wheel_with_pytorch ROOT WHEEL
check_wheel_with_pytorch() {
    local extras=("${PYPI[pytest]}")
    [[ ${PYTEST_ADDOPTS:-} != *--slow* ]] || extras+=(transformers)
    "$TOOLS/conda/torchrun/bin/python" -m venv --without-pip --system-site-packages pytorch
    install_wheel pytorch "$2" "${extras[@]}"
    pytorch/bin/python -m pytest -p no:cacheprovider --quiet --disable-warnings "$1/bindings/python/tests"
}
