//! What the transport must do beyond the contract, because of how MPI is.

use std::{ptr, thread};

use oxccl::backend::transport::{Endpoint, Fault, MAX_TRANSFER, Stream, Transfer};
use oxccl_mpi::MpiEndpoint;
use oxccl_mpi::mpi::{self, Threading};
use oxccl_testkit::transport::rank::{KEY, MOMENT, Message, until};
use oxccl_tests::Job;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{self, Pid, Signal};

use crate::contract::{connect, run};

fn open() -> Box<dyn Endpoint> {
    Box::new(MpiEndpoint::open().unwrap())
}

fn refusal() -> String {
    MpiEndpoint::open().err().expect("a refusal").to_string()
}

fn transfer(peer: usize, tag: u64, address: *mut u8, bytes: usize) -> Transfer {
    Transfer { peer, stream: Stream::Collective, tag, address, bytes, token: tag }
}

#[test]
fn an_endpoint_needs_mpi_to_be_running() {
    Job::under_mpirun(1).run(|_| {
        assert!(refusal().contains("has not been initialised"));
        let universe = mpi::initialize_with_threading(Threading::Multiple);
        assert!(open().describe().ends_with("as process 0 of 1"));
        drop(universe);
        assert!(refusal().contains("has been finalised"));
    });
}

#[test]
fn a_process_can_be_only_one_rank() {
    Job::with_mpi(1).run(|_| {
        let (one, other) = (open(), open());
        let addresses = [one.address(), other.address()];
        let error = one.connect(0, &[&addresses[0], &addresses[1]], KEY).err().unwrap();
        assert!(error.message().starts_with("ranks 0 and 1 are both process 0"), "{error}");
    });
}

#[test]
fn every_bit_of_a_tag_counts() {
    run(&open, 2, |me| {
        for bit in 0..48 {
            let tag = 1 << bit;
            let transfer =
                Transfer { token: tag, ..transfer(1 - me.rank, tag * me.rank as u64, ptr::null_mut(), 0) };
            // SAFETY: there is no memory.
            let token = unsafe { me.submit(transfer, me.rank == 0) };
            assert_eq!(matches!(me.wait(token), Err(Fault::Unexpected)), me.rank == 1, "bit {bit}");
        }
    });
}

/// Their tags are equal, but their lengths are not.
#[test]
fn what_one_transport_leaves_unread_does_not_reach_the_next() {
    Job::with_mpi(2).run(|rank| {
        let peer = 1 - rank.index;
        connect(open()).send_now(peer, Message::new(0, 64));
        connect(open()).exchange(peer, Message::new(0, 8));
    });
}

/// More than MPI's queues in shared memory hold, so that it must either keep some or hold them back.
#[test]
fn a_burst_of_finished_sends_needs_no_more_polls() {
    run(&open, 2, |me| {
        let messages = (0..20_000).map(|number| Message::new(number, 8 + number % 3 * 900));
        if me.rank == 0 {
            messages.for_each(|message| me.send_now(1, message));
            me.meet_outside();
        } else {
            thread::sleep(MOMENT);
            messages.for_each(|message| me.receive_now(0, message));
            me.meet();
        }
    });
}

#[test]
fn memory_may_be_unmapped_once_transfers_with_a_stopped_peer_are_abandoned() {
    // Without a single copy, a long message needs both of its ranks until its end.
    let job =
        Job::with_mpi(2).env("OMPI_MCA_btl_vader_single_copy_mechanism", "none").env("UCX_TLS", "self,posix");
    job.run(|rank| {
        let (mut me, peer, access) = (connect(open()), 1 - rank.index, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the mapping is new.
        let memory =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), 2 * MAX_TRANSFER, access, MapFlags::PRIVATE) }
                .unwrap();
        for (half, is_send) in [(0, true), (1, false)] {
            let address = memory.cast::<u8>().wrapping_add(half * MAX_TRANSFER);
            // SAFETY: the memory lasts until the transfer has been abandoned.
            unsafe {
                me.submit(
                    Transfer { token: half as u64, ..transfer(peer, 7, address, MAX_TRANSFER) },
                    is_send,
                )
            };
        }
        if rank.index == 1 {
            rank.signal_with("stopping", &std::process::id().to_string());
            process::kill_process(process::getpid(), Signal::STOP).unwrap();
            me.poll_for(MOMENT);
        } else {
            let stopped = Pid::from_raw(rank.wait_for("stopping").parse().unwrap()).unwrap();
            until("the peer to stop", || is_stopped(stopped));
            me.poll_for(MOMENT);
            me.transport().abandon();
            // SAFETY: nothing has the memory any more.
            unsafe { mm::munmap(memory, 2 * MAX_TRANSFER) }.unwrap();
            process::kill_process(stopped, Signal::CONT).unwrap();
        }
        // This lets MPI finish what it had begun.
        connect(open()).exchange(peer, Message::new(0, MAX_TRANSFER));
    });
}

fn is_stopped(process: Pid) -> bool {
    std::fs::read_to_string(format!("/proc/{}/status", process.as_raw_pid())).unwrap().contains("T (stopped)")
}

#[test]
fn transfers_may_outlive_mpi() {
    Job::under_mpirun(2).run(|rank| {
        let universe = mpi::initialize_with_threading(Threading::Multiple);
        let (mut me, peer) = (connect(open()), 1 - rank.index);
        me.send(peer, Message::new(0, MAX_TRANSFER).on(Stream::PointToPoint));
        me.receive(peer, Message::new(0, 8));
        // MPICH turns its locks off before it tells anybody, so no call may overlap the end.
        let may_overlap = !open().describe().contains("MPICH");
        let poller = thread::spawn(move || {
            until("the end of MPI", || may_overlap || mpi::environment::is_finalized());
            loop {
                if let Err(error) = me.transport().poll(&mut Vec::new()) {
                    return error;
                }
            }
        });
        thread::sleep(MOMENT);
        drop(universe);
        let error = poller.join().unwrap();
        assert!(error.message().contains("has been finalised"), "{error}");
    });
}
