//! Connections that come from no peer.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use oxccl_os::net::WireAddress;
use oxccl_tcp::Member;
use oxccl_testkit::transport::rank::{KEY, until};

use crate::{V4, connect, open, open_in, process, ranks, small};

const HELLO: usize = 200;
const REPLY: usize = 115;

fn call(address: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_nodelay(true).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

fn is_open(mut stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    stream.read(&mut [0]).is_err_and(|cause| cause.kind() == ErrorKind::WouldBlock)
}

#[test]
fn strays_neither_delay_a_peer_nor_keep_many_descriptors() {
    let ([mut me, mut peer], [address, _]) = ranks();
    let _silent: Vec<_> = (0..30).map(|_| call(address, b"")).collect();
    let mumbling: Vec<_> = (0..60).map(|_| call(address, b"ox")).collect();
    let garbage = [&[0xFF; 1000][..], b"GET / HTTP/1.0\r\n\r\n"].map(|bytes| call(address, bytes));
    peer.send_now(0, small(0));
    me.receive_now(1, small(0));
    until("hang-ups", || {
        !garbage.iter().any(is_open) && mumbling.iter().filter(|stream| is_open(stream)).count() <= 32
    });
}

/// A member that is dialling a listener which is no node, the hello that it has sent there, and that listener's end.
fn dial_an_impostor() -> (Member, TcpStream, [u8; HELLO]) {
    let (member, listener) = (Member::new(&process(V4), KEY).unwrap(), TcpListener::bind((V4, 0)).unwrap());
    let mut address = member.address();
    let wire = WireAddress::from(listener.local_addr().unwrap());
    bytemuck::bytes_of_mut(&mut address)[8..26].copy_from_slice(bytemuck::bytes_of(&wire));
    member.open(1, (0, address), 0);
    let ((mut stream, _), mut hello) = (listener.accept().unwrap(), [0; HELLO]);
    stream.read_exact(&mut hello).unwrap();
    (member, stream, hello)
}

#[test]
fn a_listener_without_the_key_is_told_nothing() {
    let (_member, mut stream, hello) = dial_an_impostor();
    assert!(hello.starts_with(b"oxT2") && !hello.windows(KEY.len()).any(|bytes| bytes == KEY));
    // An acceptance, with a wrong proof.
    stream.write_all(&[1; REPLY]).unwrap();
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_rank_with_another_key_is_never_heard() {
    let impatient = oxccl_tcp::Options { host_timeout: Duration::from_millis(100), ..process(V4) };
    let ([mut me, mut stranger], _) = connect([open(V4), open_in(&impatient, [0; 16])]);
    let (receive, send) = (me.receive(1, small(0)), stranger.send(0, small(0)));
    assert!(crate::loss(stranger.wait(send)).starts_with("cannot connect to rank 0"));
    me.poll();
    assert!(me.outcome(receive).is_none());
}

#[test]
fn a_hello_may_come_byte_by_byte_and_is_good_for_one_node() {
    let (_member, _, hello) = dial_an_impostor();
    let other = Member::new(&process(V4), KEY).unwrap();
    let (mut stream, mut reply) = (call(other.address().listener(), b""), Vec::new());
    for byte in hello {
        stream.write_all(&[byte]).unwrap();
        thread::sleep(Duration::from_micros(200));
    }
    stream.read_to_end(&mut reply).unwrap();
    assert_eq!(reply, [&[2][..], &[0; REPLY - 1]].concat(), "a refusal");
}
