//! Callers who are not peers.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use oxccl_backend::transport::Fault;
use oxccl_testkit::transport::rank::{BLANK, KEY, MOMENT, Message, Rank, until};

use crate::{V4, join, open, ranks};

const HELLO: usize = 48;

fn message() -> Message {
    Message::new(0, 8)
}

fn call(address: SocketAddr, words: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_nodelay(true).unwrap();
    stream.write_all(words).unwrap();
    stream.set_nonblocking(true).unwrap();
    stream
}

fn is_open(mut stream: &TcpStream) -> bool {
    stream.read(&mut [0]).is_err_and(|cause| cause.kind() == ErrorKind::WouldBlock)
}

fn until_hung_up(me: &mut Rank, stream: &TcpStream) {
    until("a hang-up", || !me.poll() && !is_open(stream));
}

/// What a rank with this key writes to send [`message`].
fn recording(from: usize, to: usize, key: [u8; 16]) -> Vec<u8> {
    let listener = TcpListener::bind((V4, 0)).unwrap();
    join(open(V4), from, &[listener.local_addr().unwrap(); 4], key).send_now(to, message());
    let mut bytes = Vec::new();
    listener.accept().unwrap().0.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn strays_neither_delay_a_peer_nor_keep_many_descriptors() {
    let ([mut me, mut peer], [address, _]) = ranks();
    let _silent: Vec<_> = (0..30).map(|_| call(address, b"")).collect();
    let mumbling: Vec<_> = (0..60).map(|_| call(address, b"ox")).collect();
    let garbage = call(address, &[0xFF; 1000]);
    drop(call(address, b"GET / HTTP/1.0\r\n\r\n"));
    peer.send_now(0, message());
    me.receive_now(1, message());
    until("hang-ups", || {
        !is_open(&garbage) && mumbling.iter().filter(|stream| is_open(stream)).count() <= 16
    });
}

#[test]
fn only_a_true_hello_to_this_rank_is_admitted() {
    let ([mut me, _], [address, _]) = ranks();
    let receive = me.receive(1, message());
    let genuine = recording(1, 0, KEY);
    let damaged = (0..HELLO).map(|index| {
        let mut bytes = genuine.clone();
        bytes[index] ^= 1;
        bytes
    });
    for words in damaged.chain([recording(1, 0, [0; 16]), recording(1, 2, KEY), recording(3, 0, KEY)]) {
        until_hung_up(&mut me, &call(address, &words));
        assert!(me.outcome(receive).is_none());
    }
    let _peer = call(address, &genuine);
    me.check(receive, 1, message());
}

#[test]
fn a_replayed_hello_does_not_replace_a_peer() {
    let ([mut me, mut peer, _], [address, ..]) = ranks();
    peer.send_now(0, message());
    me.receive_now(1, message());
    // This keeps the listener attended.
    me.receive(2, message());
    until_hung_up(&mut me, &call(address, &recording(1, 0, KEY)));
    peer.send_now(0, Message::new(1, 8));
    me.receive_now(1, Message::new(1, 8));
}

#[test]
fn a_hello_and_a_message_may_come_byte_by_byte() {
    let ([mut me, _], [address, _]) = ranks();
    let receive = me.receive(1, message());
    let mut peer = call(address, b"");
    for byte in recording(1, 0, KEY) {
        assert!(me.outcome(receive).is_none());
        peer.write_all(&[byte]).unwrap();
        me.poll_for(MOMENT / 100);
    }
    me.check(receive, 1, message());
}

#[test]
fn a_huge_length_on_the_wire_is_a_fault() {
    let ([mut me, _], [address, _]) = ranks();
    let mut words = recording(1, 0, KEY);
    words[HELLO + 8..][..4].fill(0xFF);
    let _peer = call(address, &words);
    let receive = me.receive(1, message());
    assert!(matches!(me.wait(receive), Err(Fault::Unexpected)));
    assert!(me.buffer(receive).iter().all(|&byte| byte == BLANK));
}

#[test]
fn a_connection_that_ends_inside_a_message_is_a_loss() {
    let words = recording(1, 0, KEY);
    for (length, has_dialed) in (HELLO..words.len()).flat_map(|length| [(length, false), (length, true)]) {
        let ([mut me, mut peer], [address, _]) = ranks();
        if has_dialed {
            me.send_now(1, message());
        }
        drop(call(address, &words[..length]));
        peer.close();
        let receive = me.receive(1, message());
        assert!(matches!(me.wait(receive), Err(Fault::Lost(_))), "{length} bytes");
    }
}
