//! Overlaps communication with compute: each layer's gradient is averaged while the next is computed.

use oxccl::{Communicator, Op, Operation};

const LAYERS: usize = 4;

/// Stands for the backward pass of one layer.
fn gradient(layer: usize, rank: usize) -> Vec<f32> {
    vec![(layer + 2 * rank) as f32; 1 << 20]
}

fn main() -> oxccl::Result<()> {
    let comm = Communicator::from_env()?;

    let mut requests = Vec::new();
    for layer in 0..LAYERS {
        // The request owns the gradient until `wait` hands it back.
        requests.push(comm.start(Operation::AllReduce { op: Op::Average }, gradient(layer, comm.rank())));
    }

    for (layer, request) in requests.into_iter().enumerate() {
        let mean = request.wait()?;
        assert!(mean.iter().all(|&value| value == (layer + comm.size() - 1) as f32));
        if comm.rank() == 0 {
            println!("the mean gradient of layer {layer} is {}", mean[0]);
        }
    }
    Ok(())
}
