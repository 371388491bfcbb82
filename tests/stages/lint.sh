# shellcheck shell=bash
# Formatters, linters and the docs.

stage_fmt() {
    need rustfmt
    cargo fmt --all --check
}

stage_shell() {
    local scripts
    mapfile -d '' scripts < <(sources -name '*.sh' -o -name '*.bash' -o -name '*.bats' -o -path ./.ci/run -o -path ./xtask/run)
    need shellcheck
    shellcheck --external-sources "${scripts[@]}"
}

stage_python() {
    local all typed
    mapfile -d '' all < <(sources -name '*.py' -o -name '*.pyi')
    mapfile -d '' typed < <(sources -name '*.py' ! -path '*/tests/*' ! -name 'test_*' ! -name conftest.py)
    need ruff mypy
    ruff check --cache-dir "$TOOLS/cache/ruff" "${all[@]}"
    ruff format --cache-dir "$TOOLS/cache/ruff" --check "${all[@]}"
    mypy --cache-dir "$TOOLS/cache/mypy" "${typed[@]}"
}

stage_clippy() {
    need clippy
    cargo clippy --locked --all-targets -- -D warnings
    PYO3_NO_PYTHON=1 cargo clippy --locked -p oxccl-python -- -D warnings
}

stage_xtask() {
    need clippy gcc binutils python3
    cargo clippy --locked -p xtask --all-targets -- -D warnings
    test_xtask --bins --test audit --test stages
}

stage_doc() {
    RUSTDOCFLAGS="-D warnings" cargo doc --locked --no-deps
}

stage_links() {
    local pages
    mapfile -d '' pages < <(sources -name '*.md')
    need python3
    python3 tests/suites/links.py "${pages[@]}"
}

# sources FIND-TEST...: the project's own files that match, each ended by NUL.
sources() {
    find . -type d \( -name .git -o -name .tools -o -name .venv -o -name target \) -prune -o \
        -type f \( "$@" \) -print0
}
