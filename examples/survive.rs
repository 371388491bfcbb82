//! A loop that loses a rank half-way, and carries on with the rest.
//!
//! ```sh
//! cargo build --bins --examples
//! target/debug/oxccl run -n 4 --keep-going -- target/debug/examples/survive 0   # rank 0 dies
//! ```

use std::time::Duration;

use oxccl::{Communicator, ErrorKind, Op, Result};

const STEPS: u64 = 100;
const SHARDS: u64 = 12;

/// Longer than any rank computes between two calls.
const PATIENCE: Duration = Duration::from_secs(10);

/// What must be the same on all ranks.
#[derive(Clone, Copy, Default)]
struct Model {
    step: u64,
    total: u64,
}

fn main() -> Result<()> {
    let mut comm = Communicator::from_env()?;
    let is_doomed = std::env::args().nth(1) == Some(comm.rank().to_string());
    let (mut model, mut has_shrunk) = (Model::default(), false);
    while let Err(error) = train(&comm, &mut model, has_shrunk, is_doomed) {
        if !matches!(error.kind(), ErrorKind::RankLost | ErrorKind::Timeout | ErrorKind::Aborted) {
            return Err(error);
        }
        let shrunk = comm.shrink(PATIENCE)?;
        if shrunk.comm.rank() == 0 {
            println!("{error}; going on with ranks {:?}", shrunk.former_ranks);
        }
        (comm, has_shrunk) = (shrunk.comm, true);
    }
    assert_eq!(model.total, STEPS * (0..SHARDS).sum::<u64>());
    println!("rank {} of {} has finished with {}", comm.rank(), comm.size(), model.total);
    Ok(())
}

fn train(comm: &Communicator, model: &mut Model, has_shrunk: bool, is_doomed: bool) -> Result<()> {
    if has_shrunk {
        // The call that failed here may have succeeded elsewhere, so all take one rank's model.
        let mut state = [model.step, model.total];
        comm.broadcast(&mut state, 0)?;
        *model = Model { step: state[0], total: state[1] };
    }
    while model.step < STEPS {
        if is_doomed && model.step == STEPS / 2 {
            // SAFETY: it touches no memory.
            unsafe { libc::raise(libc::SIGKILL) };
        }
        // The work is dealt out afresh at each step. The model changes only once the call has succeeded.
        let mut sum = [(comm.rank() as u64..SHARDS).step_by(comm.size()).sum::<u64>()];
        comm.all_reduce(&mut sum, Op::Sum)?;
        *model = Model { step: model.step + 1, total: model.total + sum[0] };
    }
    Ok(())
}
