# shellcheck shell=bash
# The Python package, as its users install it. PYTEST_ADDOPTS=--slow adds Inductor and the examples.

readonly BESIDE_PYTORCH=(pytest==9.2.0 transformers==5.27.1 accelerate==1.16.0)

stage_wheel() {
    local root=$PWD wheel
    need auditwheel
    build_wheel
    auditwheel show "$wheel" | tr -s ' \n' ' ' | grep -oE 'consistent with the following platform tag: "manylinux_2_28_\w+"'
    (check_wheel_alone "$root" "$wheel")
    install_beside_pytorch "$wheel" ml_dtypes==0.7.0
    pytest_beside_pytorch "$root/bindings/python/tests" -k "not (test_frameworks and slow)"
}

# The other recipes of docs/pytorch.md. It is in no lane.
stage_frameworks() {
    local root=$PWD wheel
    need g++
    build_wheel
    install_beside_pytorch "$wheel" lightning==2.6.6 deepspeed==0.20.4 torchft==0.2.0 mpi4py mpich \
        regex cachetools pydantic pyzmq msgspec cloudpickle py-cpuinfo blake3 cbor2 pybase64 pillow aiohttp requests \
        openai prometheus_client uvloop llguidance meteorjson
    # The servers' own requirements are gigabytes of CUDA. The other packages are those that their layers import.
    install_wheel pytorch --no-deps vllm==0.36.0 sglang==1.0.1 triton xgrammar==0.2.9 apache-tvm-ffi==0.1.11 \
        mistral_common jsonschema pydantic-extra-types tiktoken openai-harmony partial_json_parser gguf fastapi \
        starlette uvicorn setproctitle
    pytest_beside_pytorch "$root/bindings/python/tests/test_frameworks.py" --slow -m slow
}

# Sets `wheel`, and goes to a scratch folder.
build_wheel() {
    need gcc binutils glibc pip pytorch
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    install/release.sh --out "$scratch" wheel
    cd "$scratch" || return
    wheel=$(echo "$scratch"/oxccl-*-cp311-abi3-manylinux_2_28_*.whl)
}

# install_wheel ENVIRONMENT REQUIREMENT...
install_wheel() {
    pip --python "$1/bin/python" install --quiet --disable-pip-version-check --no-compile "${@:2}"
}

# check_wheel_alone ROOT WHEEL: with no other package, and with no Rust, compiler or any other program on the PATH.
check_wheel_alone() {
    local include library alone=(timeout 120 env -i "PATH=$PWD/clean/bin")
    python3 -m venv --without-pip clean
    install_wheel clean --no-index --only-binary :all: "$2"
    "${alone[@]}" oxccl run -n 2 -- python "$1/examples/python/all_reduce.py" | grep 'rank 1: 1 + ... + 2 = 3'
    "${alone[@]}" oxccl run -n 2 -- python "$1/bindings/python/tests/beside_libccl.py"

    PATH=$PWD/clean/bin:$PATH
    include=$(python -c 'import oxccl; print(oxccl.include_dir())')
    library=$(python -c 'import oxccl; print(oxccl.library_dir())')
    [[ -f $library/../py.typed && -f $library/../_native.pyi ]] || die "the wheel has no types"
    compgen -G "$library/../../oxccl-*.dist-info/extra_metadata/licences/pyo3-*" >/dev/null ||
        die "the wheel lacks its dependencies' licences"
    cc "$1/examples/c/all_reduce.c" -I "$include" -L "$library" -Wl,-rpath,"$library" -lccl -o from_c
    timeout 120 oxccl run -n 2 -- ./from_c
}

# install_beside_pytorch REQUIREMENT...
install_beside_pytorch() {
    "$TOOLS/conda/torchrun/bin/python" -m venv --without-pip --system-site-packages pytorch
    install_wheel pytorch "${BESIDE_PYTORCH[@]}" "$@"
}

pytest_beside_pytorch() {
    pytorch/bin/python -m pytest -p no:cacheprovider --quiet --disable-warnings "$@"
}
