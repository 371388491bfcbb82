//! What a call in a stream promises, beyond the order that every set-up checks.

use std::sync::Arc;

use oxccl::backend::{Hold, Stream};
use oxccl::{Communicator, DataType, DeviceBuffer, ErrorKind, Op, Operation, RawBuffers, Scalar, Turn};

use crate::mapping::open;
use crate::memory::{LateStream, Sharing};
use crate::runner::pass;
use crate::support::Job;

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
fn a_call_returns_before_its_peer_has_come_and_outlasts_the_communicator() {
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
        drop(comm);
        assert!(after.is_reached().unwrap());
        assert_eq!(buffer.to_vec().unwrap(), [2.0; 100]);
    });
}

#[test]
fn a_failure_lets_the_stream_go_on_and_is_logged() {
    Job::new(2).supervise(
        |rank| {
            let (comm, (stream, buffer)) = (rank.join(), set_up(&[1.0; 100]));
            if rank.index == 1 {
                rank.hang();
            }
            drop(enqueue(&comm, &stream, &buffer, Op::Sum));
            drop(enqueue(&comm, &stream, &buffer, Op::Max));
            rank.signal("enqueued");
            pass(&stream);
            assert_eq!(comm.status().unwrap_err().kind(), ErrorKind::RankLost);
            // SAFETY: there are no elements.
            let nothing = unsafe { RawBuffers::new(std::ptr::null(), std::ptr::null_mut(), 0, DataType::U8) };
            let refusal = comm.enqueue(&Turn::take(&stream, &[&comm]).unwrap(), Operation::Barrier, nothing);
            assert_eq!(refusal.unwrap_err().kind(), ErrorKind::RankLost);
            pass(&stream);
        },
        |job| {
            job.wait_for("enqueued");
            job.kill(1);
            assert!(job.wait(0).success(), "{}", job.output(0));
            assert!(
                job.output(0).contains("a call in a stream has failed: rank 1 died"),
                "{}",
                job.output(0)
            );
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
fn a_scalar_on_the_device_is_read_when_the_turn_comes() {
    for transport in ["auto", "tcp"] {
        Job::new(2).env("OXCCL_TRANSPORT", transport).run(|rank| {
            let (comm, (stream, mut buffer)) = (rank.join(), set_up(&[0.0; 100]));
            let mut scalar = DeviceBuffer::from_slice(&stream.device(), &[0f32]).unwrap();
            // SAFETY: it outlives the calls.
            let op = Op::PreMulSum(unsafe { Scalar::at(DataType::F32, scalar.as_raw().cast()) });
            for round in [1.0, 2.0] {
                buffer.write(0, &[3.0; 100]).unwrap();
                let kernel = stream.hold().unwrap();
                drop(enqueue(&comm, &stream, &buffer, op));
                scalar.write(0, &[round * (1.0 + 9.0 * rank.index as f32)]).unwrap();
                drop(kernel);
                pass(&stream);
                assert_eq!(buffer.to_vec().unwrap(), [round * 33.0; 100]);
            }
        });
    }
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
    drop(enqueue(&comm, &stream, &buffer, Op::Sum));
    while calls().is_empty() {}
    std::thread::sleep(std::time::Duration::from_millis(20));
    drop(kernel);
    pass(&stream);
    assert!(calls()[0].arrival - calls()[0].start >= 20_000_000);
}

#[test]
fn an_invalid_argument_is_refused_at_once_and_holds_nothing_up() {
    let (comm, (stream, buffer)) = (Communicator::local(1).unwrap().remove(0), set_up(&[1.0]));
    // SAFETY: the call is refused.
    let buffers =
        unsafe { RawBuffers::new(buffer.as_raw().cast(), buffer.as_raw().cast(), 1, DataType::F32) };
    let refusal =
        comm.enqueue(&Turn::take(&stream, &[&comm]).unwrap(), Operation::Broadcast { root: 1 }, buffers);
    assert_eq!(refusal.unwrap_err().message(), "broadcast: root 1 is not among the 1 ranks");
    assert!(stream.hold().unwrap().is_reached().unwrap());
    comm.barrier().unwrap();
}
