//! What holds only for a stream that waits while a host thread makes the call, as OpenCL's does.

use std::sync::Arc;

use oxccl::backend::{Hold, Stream};
use oxccl::{Communicator, DataType, DeviceBuffer, Op, Operation, RawBuffers, Turn};
use oxccl_tests::Job;
use oxccl_tests::conformance::memory::{LateStream, Sharing};
use oxccl_tests::conformance::user_stream::within;

use crate::caller::PATIENCE;
use crate::staging::open;

fn set_up(values: &[f32]) -> (LateStream, DeviceBuffer<f32>) {
    let (_, device) = open(Sharing::Full);
    (LateStream::new(Arc::clone(&device)), DeviceBuffer::from_slice(&device, values).unwrap())
}

/// Returns a hold that is reached when the call has finished.
fn enqueue(comm: &Communicator, stream: &LateStream, buffer: &DeviceBuffer<f32>, op: Op) -> Box<dyn Hold> {
    let address = buffer.as_raw().cast();
    // SAFETY: every test keeps the buffer until the stream has passed the call.
    let buffers = unsafe { RawBuffers::new(address, address, buffer.len(), DataType::F32) };
    comm.enqueue(&Turn::take(stream, &[comm]).unwrap(), Operation::AllReduce { op }, buffers).unwrap();
    stream.hold().unwrap()
}

#[test]
fn even_the_first_call_returns_before_its_peer_has_come() {
    Job::new(2).run(|rank| {
        let (comm, (stream, buffer)) = (rank.join(), set_up(&[1.0; 100]));
        if rank.index == 1 {
            rank.wait_for("enqueued");
        }
        let after = enqueue(&comm, &stream, &buffer, Op::Sum);
        if rank.index == 0 {
            assert!(!after.is_reached().unwrap());
            rank.signal("enqueued");
        }
        assert!(within(PATIENCE, || after.is_reached().unwrap()));
        assert_eq!(buffer.to_vec().unwrap(), [2.0; 100]);
    });
}

#[test]
fn a_failure_that_lets_the_stream_go_on_is_logged() {
    Job::new(2).env("OXCCL_ON_STREAM_ERROR", "continue").supervise(
        |rank| {
            let (comm, (stream, buffer)) = (rank.join(), set_up(&[1.0; 100]));
            if rank.index == 1 {
                rank.hang();
            }
            let after = enqueue(&comm, &stream, &buffer, Op::Sum);
            rank.signal("enqueued");
            assert!(within(PATIENCE, || after.is_reached().unwrap()));
        },
        |job| {
            job.wait_for("enqueued");
            job.kill(1);
            job.finish();
            assert!(job.output(0).contains("a call in a stream has failed: rank 1 died"));
        },
    );
}

#[test]
fn a_stream_that_never_gets_there_is_named_in_the_timeout() {
    Job::new(1).env("OXCCL_TIMEOUT", "300ms").run(|rank| {
        let (comm, (stream, buffer)) = (rank.join(), set_up(&[1.0]));
        let _endless_kernel = stream.hold().unwrap();
        let request = comm.start_in(
            &Turn::take(&stream, &[&comm]).unwrap(),
            Operation::AllReduce { op: Op::Sum },
            buffer,
        );
        let error = request.wait().unwrap_err().error;
        assert!(error.message().ends_with("waiting for the work before it in its stream"), "{error}");
    });
}

#[test]
fn a_forked_child_releases_neither_a_turn_nor_memory() {
    Job::new(1).run(|_| {
        let (stream, buffer) = set_up(&[1.0]);
        let (turn, after) = (Turn::take(&stream, &[]).unwrap(), stream.hold().unwrap());
        let (device, address) = (stream.device(), buffer.as_raw());
        // SAFETY: no other thread holds a lock, and the child only drops, looks and exits.
        unsafe {
            if libc::fork() == 0 {
                drop((turn, buffer));
                libc::_exit((after.is_reached().unwrap() || device.is_host_memory(address.cast())).into());
            }
            let mut status = -1;
            libc::wait(&mut status);
            assert_eq!(status, 0);
        }
    });
}

#[test]
fn a_trace_has_a_rank_arrive_when_its_turn_comes() {
    let (folder, mut settings) = (tempfile::tempdir().unwrap(), oxccl::Settings::default());
    settings.set("OXCCL_TRACE", folder.path().to_str().unwrap()).unwrap();
    let (comm, (stream, buffer)) =
        (Communicator::local_with(1, &settings).unwrap().remove(0), set_up(&[1.0]));
    let path = std::fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
    let calls = || oxccl::trace::Recording::parse(&std::fs::read(&path).unwrap()).unwrap().calls;
    let kernel = stream.hold().unwrap();
    let after = enqueue(&comm, &stream, &buffer, Op::Sum);
    while calls().is_empty() {}
    std::thread::sleep(std::time::Duration::from_millis(20));
    drop(kernel);
    assert!(within(PATIENCE, || after.is_reached().unwrap()));
    assert!(calls()[0].arrival - calls()[0].start >= 20_000_000);
}
