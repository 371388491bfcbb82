//! Connections to a running job's ports that come from no rank.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use crate::{exercise, job};

/// More than a process keeps.
const SILENT_CALLERS: usize = 80;

/// What a listener must hang up on. The last is a hello with no proof, and data behind it.
fn garbage() -> [Vec<u8>; 3] {
    let hello = [&b"oxT2"[..], &[0; 196], &[7; 100]].concat();
    [b"GET / HTTP/1.1\r\nHost: cluster\r\nUser-Agent: a health check\r\n\r\n".into(), vec![0xff; 5000], hello]
}

fn call(address: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

/// They come before the ranks' own connections for data, and stay until the job has ended. So a job that
/// waited for any would time out.
#[test]
#[ignore = "needs root"]
fn strays_neither_join_nor_delay_a_job() {
    job(&[0, 1, 1]).env("OXCCL_TIMEOUT", "20s").supervise(
        |rank| {
            let comm = rank.join_across();
            rank.pause("joined");
            exercise(&comm);
            rank.pause("done");
            comm.status().unwrap();
        },
        |job| {
            let (mut silent, mut garbled) = (Vec::new(), Vec::new());
            job.at("joined", || {
                let listeners = [0, 1].map(|host| job.hosts().listeners(host)).concat();
                let listeners: Vec<_> =
                    listeners.into_iter().filter(|at| !at.ip().is_unspecified()).collect();
                assert_eq!(listeners.len(), 2 * job.size());
                job.hosts().run(0, || {
                    for address in listeners {
                        drop(call(address, b""));
                        // Every other one says the start of a hello, and no more.
                        silent
                            .extend((0..SILENT_CALLERS).map(|index| call(address, &b"ox"[..index % 2 * 2])));
                        garbled.extend(garbage().map(|bytes| call(address, &bytes)));
                    }
                });
            });
            job.at("done", || {
                for mut stream in garbled {
                    stream.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
                    let answer = stream.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
                    assert!(
                        matches!(answer, Ok(0..=64) | Err(ErrorKind::ConnectionReset)),
                        "{stream:?}: {answer:?}"
                    );
                }
            });
            job.finish();
        },
    );
}
