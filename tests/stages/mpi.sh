# shellcheck shell=bash
# The MPI transport, on Open MPI and MPICH.

stage_mpi() {
    local flavour
    need openmpi-bin mpich libopenmpi-dev libmpich-dev libclang-dev
    for flavour in openmpi mpich; do
        export MPICC=mpicc.$flavour MPIRUN=mpirun.$flavour
        # Its build script does not watch MPICC. Another target folder would mean building everything again.
        cargo clean --locked --quiet -p mpi-sys
        cargo test --locked --features mpi --test mpi
        # The suite is slow to build, and the tests above have the transport's whole contract.
        [[ $flavour == mpich && -z ${TEST_MPI_ALL:-} ]] ||
            TEST_SIZES=${TEST_SIZES:-3} cargo test --locked --features mpi --test conformance over_mpi::
        ((EUID != 0)) || test_mpi_as_nobody
    done
    cargo test --locked --features mpi --doc from_mpi
}

# In the lane of `clippy`, which has checked the dependencies. No other target has code for the feature.
stage_mpi_lint() {
    need_mpi_to_build
    need clippy
    cargo clippy --locked --features mpi -p oxccl -p oxccl-mpi -p oxccl-tests --lib --test mpi --test conformance \
        -- -D warnings
}

# With a copy of the program, since the target folder may be closed to other users.
test_mpi_as_nobody() (
    local program folder
    program=$("$XTASK" test-program mpi --features mpi)
    folder=$(mktemp -d)
    trap 'rm -rf "$folder"' EXIT
    cp "$program" "$folder/mpi"
    chown -R nobody "$folder"
    cd "$folder" || exit
    HOME=$folder setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups ./mpi a_sub_communicator
)
