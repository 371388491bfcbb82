//! `OXCCL_ENCRYPT`.

use std::fs;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use oxccl::{ErrorKind, Op, Settings};
use oxccl_tests::leaving::data_ports;
use oxccl_tests::{Job, Rank};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType};

use crate::{UNEVEN, exercise, exercise_with, job};

const ENCRYPT: &str = "OXCCL_ENCRYPT";

fn encrypted(layout: &[usize]) -> Job {
    job(layout).env(ENCRYPT, "on")
}

#[test]
#[ignore = "needs root"]
fn every_call_works_and_so_do_a_split_and_a_shrink() {
    encrypted(&UNEVEN).run(|rank| {
        let comm = rank.join_across();
        exercise(&comm);
        let half = comm.split(Some(rank.index as u32 % 2), 0).unwrap().unwrap();
        exercise_with(&half, &[5000]);
        rank.meet();
        if rank.index > 0 {
            comm.barrier().unwrap_err();
            exercise_with(&comm.shrink(Duration::from_secs(60)).unwrap().comm, &[5000]);
        }
    });
}

/// Data, an error that is spread, and a setting that ranks compare at start-up.
const SECRETS: [&[u8]; 3] = [b"the payload, 16B", b"aborted", b"384 KiB"];

/// Which of [`SECRETS`] cross the first host's interfaces.
fn captured(job: Job) -> [bool; 3] {
    let body = |rank: &Rank| {
        rank.pause("listening");
        let comm = rank.join_across();
        for bytes in [16, 50_000] {
            comm.broadcast(SECRETS[0].repeat(bytes / 16), 0).unwrap();
        }
        comm.barrier().unwrap();
        rank.meet();
        if rank.index == 0 {
            comm.abort();
        }
        assert_eq!(comm.barrier().unwrap_err().kind(), ErrorKind::Aborted);
        rank.meet();
    };
    let mut packets = Vec::<u8>::new();
    job.env("OXCCL_CHUNK", "384K").supervise(body, |job| {
        let capture = job.at("listening", || job.hosts().run(0, open_capture));
        job.finish();
        let mut packet = vec![0; 1 << 17];
        while let Ok((bytes, _)) = net::recv(&capture, &mut packet, RecvFlags::DONTWAIT) {
            packets.extend(&packet[..bytes]);
        }
    });
    assert!(packets.len() > 50_000, "{}", packets.len());
    SECRETS.map(|secret| packets.windows(secret.len()).any(|run| run == secret))
}

fn open_capture() -> OwnedFd {
    let socket = net::socket(AddressFamily::PACKET, SocketType::RAW, Some(net::eth::ALL)).unwrap();
    net::sockopt::set_socket_recv_buffer_size_force(&socket, 16 << 20).unwrap();
    socket
}

#[test]
#[ignore = "needs root"]
fn a_capture_shows_no_data_and_no_control() {
    assert_eq!(captured(encrypted(&[0, 1])), [false; 3]);
}

#[test]
#[ignore = "needs root"]
fn a_capture_shows_them_without_encryption() {
    assert_eq!(captured(job(&[0, 1])), [true; 3]);
}

/// Writes a record of the right form to this process's data or control connections, as a router could.
fn forge(data_ports: &[u16], is_data: bool) {
    let record = [&[20, 0, !20, !0][..], &[7; 20]].concat();
    let mut forged = 0;
    for entry in fs::read_dir("/proc/self/fd").unwrap() {
        // SAFETY: it is only used as a socket, and the communicator keeps its sockets open.
        let socket =
            unsafe { BorrowedFd::borrow_raw(entry.unwrap().file_name().to_str().unwrap().parse().unwrap()) };
        let ends = [net::getsockname(socket).ok(), net::getpeername(socket).ok().flatten()];
        if let [Some(near), Some(far)] = ends.map(|end| SocketAddr::try_from(end?).ok())
            && [near, far].iter().any(|end| data_ports.contains(&end.port())) == is_data
        {
            forged += net::send(socket, &record, SendFlags::NOSIGNAL).is_ok() as usize;
        }
    }
    assert!(forged > 0);
}

#[test]
#[ignore = "needs root"]
fn forged_traffic_is_an_error_that_names_the_peer() {
    for is_data in [true, false] {
        encrypted(&[0, 1]).run(|rank| {
            let comm = rank.join_across();
            let ports = data_ports(&comm);
            rank.meet();
            if rank.index == 1 {
                forge(&ports, is_data);
            }
            let error =
                std::iter::repeat_with(|| comm.all_reduce([1], Op::Sum)).find_map(Result::err).unwrap();
            let is_named = error.message().contains("traffic from rank 1 was changed or replayed");
            assert!(is_named || rank.index == 1, "{error}");
            rank.meet();
        });
    }
}

#[test]
#[ignore = "needs root"]
fn ranks_that_disagree_fail_at_start_up() {
    for (only, message) in [(0, "on on rank 0, but off on rank 1"), (1, "off on rank 0, but on on rank 1")] {
        job(&[0, 1]).rank_env(only, ENCRYPT, "on").run(|rank| {
            let error = rank.try_join_across().unwrap_err();
            assert_eq!(
                (error.kind(), error.message()),
                (ErrorKind::Mismatch, &*format!("{ENCRYPT} is {message}"))
            );
        });
    }
}

#[test]
#[ignore = "needs root"]
fn a_transport_that_cannot_encrypt_fails_at_start_up() {
    encrypted(&[0, 1]).env("OXCCL_TRANSPORT", "ofi").run(|rank| {
        let error = rank.try_join_across().unwrap_err();
        assert!(error.message().contains("it cannot encrypt, and OXCCL_ENCRYPT is on"), "{error}");
    });
}

#[test]
#[ignore = "needs root"]
fn a_split_of_a_plain_communicator_is_refused() {
    job(&[0, 1]).run(|rank| {
        let (comm, mut settings) = (rank.join_across(), Settings::from_env().unwrap());
        settings.set(ENCRYPT, "on").unwrap();
        let error = comm.split_with(Some(0), 0, &settings).unwrap_err();
        assert!(error.message().contains("must be on for the parent too"), "{error}");
        comm.barrier().unwrap();
    });
}
