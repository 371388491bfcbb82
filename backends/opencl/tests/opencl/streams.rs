//! Holds, in an application's own context and queues.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use opencl3::command_queue::{CL_NON_BLOCKING, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, CommandQueue};
use opencl3::context::Context;
use opencl3::event::{CL_COMPLETE, Event, create_user_event, set_user_event_status};
use opencl3::memory::{CL_MEM_READ_WRITE, svm_alloc, svm_free};
use opencl3::types::cl_event;
use oxccl_backend::{DataType, ReduceOp, Reduction, Reuse, Stream as _};
use oxccl_opencl::{Device, Stream};
use oxccl_testkit::device as contract;

use crate::device;

/// Long enough for work that was wrongly let through to run.
const A_WHILE: Duration = Duration::from_millis(100);

fn own_context() -> Context {
    Context::from_device(&device().id().into()).unwrap()
}

fn queue_in(context: &Context, properties: u64) -> CommandQueue {
    CommandQueue::create_default_with_properties(context, properties, 0).unwrap()
}

#[test]
#[ignore = "needs an OpenCL device"]
fn a_call_runs_between_the_work_before_and_after_it() {
    let context = own_context();
    for properties in [0, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE] {
        let queue = queue_in(&context, properties);
        let (input, mut output) = ([21_u32; 1000], [0_u32; 1000]);
        let bytes = size_of_val(&input);
        // SAFETY: the context and the queue are alive.
        let (stream, svm) = unsafe {
            (
                Stream::adopt(queue.get()).unwrap(),
                svm_alloc(context.get(), CL_MEM_READ_WRITE, bytes, 0).unwrap(),
            )
        };
        // SAFETY: the buffers are that long, and the queue is finished before they go.
        let copy = |to, from, after: &[cl_event]| unsafe {
            queue.enqueue_svm_mem_cpy(CL_NON_BLOCKING, to, from, bytes, after)
        };

        let start = Event::new(create_user_event(context.get()).unwrap());
        copy(svm, input.as_ptr().cast(), &[start.get()]).unwrap();
        let hold = stream.hold().unwrap();
        let last = copy(output.as_mut_ptr().cast(), svm, &[]).unwrap();
        // A hold that is dropped before it is reached lets nothing through early.
        drop(stream.hold().unwrap());
        thread::sleep(A_WHILE);
        assert!(!hold.is_reached().unwrap());

        set_user_event_status(start.get(), CL_COMPLETE).unwrap();
        let began = Instant::now();
        while !hold.is_reached().unwrap() {
            assert!(began.elapsed() < Duration::from_secs(60), "the hold is never reached");
            thread::yield_now();
        }
        let (data_type, op, destination) = (DataType::U32, ReduceOp::Sum, svm.cast::<u8>());
        let (sources, count, reuse) = (&[destination.cast_const(); 2], input.len(), Reuse::Soon);
        let doubling = Reduction { data_type, op, sources, scales: &[], destination, count, reuse };
        // SAFETY: the queue is held, and the work is waited for.
        unsafe { stream.device().reduce(&doubling) }.unwrap();
        contract::wait(&*stream.device());
        thread::sleep(A_WHILE);
        assert!(last.command_execution_status().unwrap().0 > CL_COMPLETE);

        // It outlives its stream, and ends on another thread.
        drop(stream);
        thread::spawn(|| drop(hold)).join().unwrap();
        queue.finish().unwrap();
        assert_eq!(output, [42; 1000]);
        // SAFETY: the queue has finished.
        unsafe { svm_free(context.get(), svm) }.unwrap();
    }
}

#[test]
#[ignore = "needs an OpenCL device"]
fn a_context_and_a_device_are_adopted_once() {
    let listed = device();
    // SAFETY: every context is alive, and has that device.
    let adopt = |context| unsafe { Device::adopt(context, listed.id()) }.unwrap().shared();
    assert!(Arc::ptr_eq(&adopt(listed.context().unwrap()), &listed.shared()));

    let context = own_context();
    let adopted = adopt(context.get());
    assert!(Arc::ptr_eq(&adopted, &adopt(context.get())));
    assert_ne!(adopted.identity(), listed.shared().identity());

    // One that is in use stays, however many follow it. One that is not is let go in the end.
    let first_idle = Arc::downgrade(&adopt(own_context().get()));
    (0..16).for_each(|_| drop(adopt(own_context().get())));
    assert!(first_idle.upgrade().is_none());
    assert!(Arc::ptr_eq(&adopted, &adopt(context.get())));
}

#[test]
#[ignore = "needs an OpenCL device"]
fn a_null_queue_is_refused() {
    // SAFETY: every loader checks for null.
    let error = unsafe { Stream::adopt(ptr::null_mut()) }.err().unwrap();
    assert!(error.message().contains("CL_INVALID_COMMAND_QUEUE"), "{error}");
}
