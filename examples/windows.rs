//! Registers a buffer once as a window, so that peers read it where it lies in every later call.

use oxccl::{Communicator, Op, SharedBuffer};

fn main() -> oxccl::Result<()> {
    let comm = Communicator::from_env()?;

    let mut gradient = SharedBuffer::<f32>::new(1 << 20)?;
    // Registering is a collective, and lasts until the window is dropped.
    let _window = comm.register(&gradient)?;

    for step in 1..=3 {
        gradient.fill(step as f32);
        comm.all_reduce(&mut gradient, Op::Sum)?;
        assert!(gradient.iter().all(|&sum| sum == (step * comm.size()) as f32));
        if comm.rank() == 0 {
            println!("the sum at step {step} is {}", gradient[0]);
        }
    }
    Ok(())
}
