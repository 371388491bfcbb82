//! A first program: every rank gets the sum of all ranks' numbers.
//!
//! ```sh
//! cargo build --bins --examples
//! target/debug/oxccl run -n 4 -- target/debug/examples/all_reduce
//! ```

use oxccl::{Communicator, Op};

fn main() -> oxccl::Result<()> {
    let comm = Communicator::from_env()?;
    let (rank, size) = (comm.rank(), comm.size());

    let mut numbers = [1, rank as u64];
    comm.all_reduce(&mut numbers, Op::Sum)?;

    assert_eq!(numbers, [size as u64, (0..size as u64).sum()]);
    println!("rank {rank} of {size} has {numbers:?}");
    Ok(())
}
