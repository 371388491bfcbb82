//! `Communicator::from_mpi`, and communicators whose transport is MPI.

use std::thread;
use std::time::Duration;

use oxccl::{Communicator, ErrorKind, Op, Operation, Settings};
use oxccl_mpi::mpi::topology::{Color, SimpleCommunicator};
use oxccl_mpi::mpi::traits::{Communicator as _, Destination, Source};
use oxccl_mpi::mpi::{self, Threading};
use oxccl_tests::Job;

fn over_mpi(job: Job) -> Job {
    job.env("OXCCL_TRANSPORT", "mpi")
}

fn from_world() -> oxccl::Result<Communicator> {
    Communicator::from_mpi(&SimpleCommunicator::world())
}

/// The ranks in `MPI_COMM_WORLD` of the communicator's ranks.
fn processes(comm: &Communicator) -> Vec<i32> {
    let mut all = vec![SimpleCommunicator::world().rank(); comm.size()];
    comm.all_gather(&mut all).unwrap();
    all
}

#[test]
fn a_sub_communicator_keeps_its_ranks_and_their_order_on_any_transport() {
    Job::with_mpi(5).run(|_| {
        let world = SimpleCommunicator::world();
        let part = world.split_by_color_with_key(Color::with_value(world.rank() % 2), -world.rank()).unwrap();
        for transport in ["auto", "tcp", "mpi"] {
            let mut settings = Settings::from_env().unwrap();
            settings.set("OXCCL_TRANSPORT", transport).unwrap();
            let comm = Communicator::from_mpi_with(&part, &settings).unwrap();
            assert_eq!(processes(&comm), [&[4, 2, 0][..], &[3, 1]][world.rank() as usize % 2], "{transport}");
        }
    });
}

#[test]
fn one_rank_that_cannot_join_tells_them_all() {
    for (culprit, name) in [(0, "OXCCL_CHUNK"), (2, "OXCCL_IFACE")] {
        // The job's deadline comes long before a rank would give up.
        Job::with_mpi(3).env("OXCCL_TIMEOUT", "1000s").rank_env(culprit, name, "nonsense").run(|_| {
            let error = from_world().unwrap_err();
            assert!(error.message().starts_with(&format!("rank {culprit} could not join")), "{error}");
            assert!(error.message().contains("nonsense"), "{error}");
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        });
    }
}

#[test]
fn an_inter_communicator_is_refused() {
    Job::with_mpi(2).run(|rank| {
        use mpi::raw::{AsRaw, FromRaw};
        // SAFETY: each process is a group of its own, and the handle is new.
        let inter = unsafe {
            let (mut inter, world) = (mpi::ffi::RSMPI_COMM_NULL, SimpleCommunicator::world().as_raw());
            mpi::ffi::MPI_Intercomm_create(
                mpi::ffi::RSMPI_COMM_SELF,
                0,
                world,
                1 - rank.index as i32,
                0,
                &mut inter,
            );
            mpi::topology::InterCommunicator::from_raw(inter)
        };
        assert!(Communicator::from_mpi(&inter).unwrap_err().message().contains("inter-communicator"));
    });
}

#[test]
fn only_the_transport_needs_thread_support() {
    Job::under_mpirun(2).run(|rank| {
        assert!(from_world().unwrap_err().message().contains("has not been initialised"));
        // One rank is enough to spoil it, and the other must not wait for it inside MPI.
        let _universe =
            mpi::initialize_with_threading([Threading::Multiple, Threading::Serialized][rank.index]);
        assert_eq!(processes(&from_world().unwrap()), [0, 1]);

        let mut settings = Settings::from_env().unwrap();
        settings.set("OXCCL_TRANSPORT", "mpi").unwrap();
        let error = Communicator::from_mpi_with(&SimpleCommunicator::world(), &settings).unwrap_err();
        assert!(
            error.message().contains("rank 1") && error.message().contains("MPI_THREAD_MULTIPLE"),
            "{error}"
        );
    });
}

/// MPI's message is sent only once rank 0 has done its part in the background.
#[test]
fn a_request_moves_while_the_application_is_inside_mpi() {
    over_mpi(Job::with_mpi(2)).run(|rank| {
        let (world, comm) = (SimpleCommunicator::world(), from_world().unwrap());
        let request = comm.start(Operation::AllReduce { op: Op::Sum }, vec![1u32; 3 << 20]);
        if rank.index == 0 {
            assert_eq!(world.any_process().receive::<u8>().0, 7);
        }
        assert!(request.wait().unwrap().iter().all(|&sum| sum == 2));
        if rank.index == 1 {
            world.process_at_rank(0).send(&7u8);
        }
    });
}

#[test]
fn threads_make_communicators_at_the_same_time() {
    over_mpi(Job::with_mpi(4)).run(|rank| {
        // Two threads want each set of processes, and the sets overlap.
        let parents: Vec<_> = (0..8).map(|_| from_world().unwrap()).collect();
        thread::scope(|scope| {
            for (left_out, parent) in (0..4).cycle().zip(&parents) {
                scope.spawn(move || {
                    if let Some(part) = parent.split((rank.index != left_out).then_some(0), 0).unwrap() {
                        assert!(
                            processes(&part).into_iter().eq((0..4).filter(|&other| other != left_out as i32))
                        );
                    }
                });
            }
        });
    });
}

#[test]
fn an_abort_ends_a_wait_and_leaves_mpi_usable() {
    over_mpi(Job::with_mpi(2)).run(|rank| {
        let comm = from_world().unwrap();
        if rank.index == 0 {
            thread::sleep(Duration::from_millis(100));
            comm.abort();
        }
        assert_eq!(comm.send(vec![0u8; 16 << 20], 1 - rank.index).unwrap_err().kind(), ErrorKind::Aborted);
        assert_eq!(processes(&from_world().unwrap()), [0, 1]);
    });
}

#[test]
fn a_communicator_may_outlive_mpi() {
    over_mpi(Job::under_mpirun(2)).run(|_| {
        let universe = mpi::initialize_with_threading(Threading::Multiple);
        let comm = from_world().unwrap();
        // This starts the progress thread.
        comm.start(Operation::AllReduce { op: Op::Sum }, vec![0u8; 8]).wait().unwrap();
        drop(universe);
        for error in [comm.barrier().unwrap_err(), from_world().unwrap_err()] {
            assert!(error.message().contains("has been finalised"), "{error}");
        }
    });
}

#[test]
fn ranks_that_run_ahead_do_not_fill_the_root_s_memory() {
    let job = over_mpi(Job::with_mpi(3)).deadline(Duration::from_secs(600));
    job.run(|_| oxccl_tests::run_ahead::short_gathers_leave_the_root_s_memory_flat(&from_world().unwrap()));
}
