//! Every stage. To add one, write `stage_NAME` in a file of `tests/stages`, and list NAME here.

pub struct Lane {
    pub name: &'static str,
    /// How far below the others' its priority is.
    pub niceness: u8,
    pub stages: &'static [&'static str],
}

/// A whole run has these at once. Each but the first has a log and a Cargo folder of its own.
pub const LANES: [Lane; 3] = [
    Lane {
        name: "main",
        niceness: 0,
        stages: &[
            "test",
            "hosts",
            "ofi",
            "verbs_build",
            "nccl",
            "nccl_net",
            "mpi",
            "opencl",
            "cuda",
            "chaos",
            "examples",
            "threads",
            "compare",
            "cmake",
            "cpp",
            "cpp_sycl",
            "launchers",
            "ze_driver",
            "level_zero",
            "sycl",
        ],
    },
    // Mostly builds with flags of their own, which take the time that the first lane spends waiting for
    // ranks. The guests have clocks of their own, and so can share the cores too. `wheel`, `archives` and
    // `instructions` each start with the library that the stage before it has built last.
    Lane {
        name: "side",
        niceness: 5,
        stages: &["loom", "sanitizer", "wheel", "archives", "instructions", "verbs_guests"],
    },
    // These share their compiled macros. None is timed, so they can make do with idle cores.
    Lane {
        name: "lint",
        niceness: 10,
        stages: &[
            "fmt", "shell", "python", "links", "mpi_lint", "clippy", "doc", "fuzz", "features", "xtask",
            "crates",
        ],
    },
];

/// These run only when they are named.
pub const BY_NAME: [&str; 5] = ["aarch64", "frameworks", "intel_gpu", "reproducible", "verbs"];

/// A stage, and one that it waits for if that is in the same run. Unless that one passes, both end alike.
pub const WAITS_FOR: [(&str, &str); 1] = [("verbs_guests", "verbs_build")];

pub fn in_lanes() -> impl Iterator<Item = &'static str> {
    LANES.iter().flat_map(|lane| lane.stages).copied()
}

pub fn all() -> impl Iterator<Item = &'static str> {
    in_lanes().chain(BY_NAME)
}

#[test]
fn every_stage_is_listed_once() {
    let scripts = super::scripts();
    let mut written: Vec<_> =
        scripts.lines().filter_map(|line| line.strip_prefix("stage_")?.strip_suffix("() {")).collect();
    let mut listed = Vec::from_iter(all());
    written.sort();
    listed.sort();
    assert_eq!(written, listed);
}
