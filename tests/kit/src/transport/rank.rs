//! Drives transports as the core does, with a thread for each rank.

use std::collections::HashMap;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::task::Wake;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use oxccl_backend::transport::{Endpoint, Fault, Key, Posted, Rest, Stream, TAG_MASK, Transfer, Transport};

/// Opens one rank's endpoint.
pub type Open<'a> = &'a (dyn Fn() -> Box<dyn Endpoint> + Sync);

pub const KEY: Key = *b"sixteen key byte";

/// No wait of a working transport comes near this.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Long enough for a message to arrive, where a test looks for something not to happen.
pub const MOMENT: Duration = Duration::from_millis(200);

/// What the memory of a receive holds beforehand.
pub const BLANK: u8 = 0xEE;

/// The blank bytes that follow each buffer.
const MARGIN: usize = 64;

/// Describes a message to both of its ranks. The number decides the tag, contents and alignment.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub stream: Stream,
    pub number: usize,
    pub bytes: usize,
}

impl Message {
    pub fn new(number: usize, bytes: usize) -> Self {
        Self { stream: Stream::Collective, number, bytes }
    }

    pub fn on(self, stream: Stream) -> Self {
        Self { stream, ..self }
    }

    fn tag(self, from: usize, to: usize) -> u64 {
        // An odd factor keeps distinct numbers distinct.
        let unique = (((self.number * 64 + from) * 64 + to) * 2 + self.stream as usize) as u64;
        unique.wrapping_mul(0x9E37_79B9_7F4A_7C15) & TAG_MASK
    }

    fn offset(self) -> usize {
        self.number % 17
    }

    fn blank(self) -> Vec<u8> {
        vec![BLANK; self.offset() + self.bytes + MARGIN]
    }

    /// The buffer that holds this message, between its margins.
    pub fn filled(self, from: usize, to: usize) -> Vec<u8> {
        let (mut buffer, mut state) = (self.blank(), self.tag(from, to));
        for chunk in buffer[self.offset()..][..self.bytes].chunks_mut(4) {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            chunk.copy_from_slice(&state.to_be_bytes()[..chunk.len()]);
        }
        buffer
    }
}

/// A transfer that has been posted.
#[derive(Clone, Copy, Debug)]
pub struct Token(usize);

/// What a transport's waker sets, and a sleep clears.
#[derive(Default)]
struct Alarm(Mutex<bool>, Condvar);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }
}

pub struct Rank {
    // First, so that it is dropped before the buffers.
    transport: Option<Box<dyn Transport>>,
    pub rank: usize,
    pub size: usize,
    buffers: Vec<Vec<u8>>,
    outcomes: HashMap<usize, Result<(), Fault>>,
    arrivals: &'static AtomicUsize,
    meetings: usize,
    alarm: Arc<Alarm>,
}

/// Runs `body` on each of `size` new ranks. Transports keep polling until every body has returned.
pub fn run(open: Open, size: usize, body: impl Fn(&mut Rank) + Sync) {
    let endpoints: Vec<_> = (0..size).map(|_| open()).collect();
    let addresses: Vec<_> = endpoints.iter().map(|endpoint| endpoint.address()).collect();
    let addresses: Vec<_> = addresses.iter().map(Vec::as_slice).collect();
    let arrivals = new_counter();
    thread::scope(|scope| {
        for (rank, endpoint) in endpoints.into_iter().enumerate() {
            let (addresses, body) = (&addresses, &body);
            scope.spawn(move || Rank::connect(endpoint, rank, addresses, KEY).play(arrivals, body));
        }
    });
}

/// It lasts as long as the process, and stays listed so that it does not count as a leak.
fn new_counter() -> &'static AtomicUsize {
    static ALL: Mutex<Vec<&AtomicUsize>> = Mutex::new(Vec::new());
    ALL.lock().unwrap().push_mut(Box::leak(Box::default()))
}

/// Spins until `is_done`, for at most [`PATIENCE`].
pub fn until(what: &str, mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < PATIENCE, "waited in vain for {what}");
        thread::sleep(Duration::from_micros(200));
    }
}

impl Rank {
    pub fn connect(endpoint: Box<dyn Endpoint>, rank: usize, addresses: &[&[u8]], key: Key) -> Self {
        let (mut transport, alarm) =
            (endpoint.connect(rank, addresses, key).unwrap(), Arc::<Alarm>::default());
        transport.set_waker(Arc::clone(&alarm).into());
        Self {
            transport: Some(transport),
            alarm,
            rank,
            size: addresses.len(),
            buffers: Vec::new(),
            outcomes: HashMap::new(),
            arrivals: new_counter(),
            meetings: 0,
        }
    }

    /// Runs `body`, and then meets the other ranks. All have the same `arrivals`, which start at zero.
    pub fn play(mut self, arrivals: &'static AtomicUsize, body: impl FnOnce(&mut Self)) {
        self.arrivals = arrivals;
        body(&mut self);
        self.meet();
    }

    pub fn transport(&mut self) -> &mut dyn Transport {
        self.transport.as_deref_mut().expect("the transport is open")
    }

    pub fn close(&mut self) {
        self.transport = None;
    }

    pub fn send(&mut self, peer: usize, message: Message) -> Token {
        self.post(peer, message, message.filled(self.rank, peer), true)
    }

    pub fn receive(&mut self, peer: usize, message: Message) -> Token {
        self.post(peer, message, message.blank(), false)
    }

    fn post(&mut self, peer: usize, message: Message, mut buffer: Vec<u8>, is_send: bool) -> Token {
        let Message { stream, bytes, .. } = message;
        let tag = if is_send { message.tag(self.rank, peer) } else { message.tag(peer, self.rank) };
        let address = if bytes == 0 { ptr::null_mut() } else { buffer[message.offset()..].as_mut_ptr() };
        self.buffers.push(buffer);
        let token = Token(self.buffers.len() - 1);
        // SAFETY: the buffer outlives the transport, and is not used until the transfer has ended.
        unsafe { self.submit(Transfer { peer, stream, tag, address, bytes, token: token.0 as u64 }, is_send) }
    }

    /// Posts a transfer, as often as it takes. Its token must be new.
    ///
    /// # Safety
    /// As for [`Transport::send`] and [`Transport::receive`].
    pub unsafe fn submit(&mut self, transfer: Transfer, is_send: bool) -> Token {
        let token = Token(transfer.token as usize);
        until("room for a transfer", || {
            let transport = self.transport();
            // SAFETY: the caller's promise.
            let posted =
                unsafe { if is_send { transport.send(transfer) } else { transport.receive(transfer) } };
            match posted.unwrap() {
                Posted::Done => self.record(token, Ok(())),
                Posted::Pending => {}
                Posted::Busy => {
                    self.poll();
                    return false;
                }
            }
            true
        });
        token
    }

    fn record(&mut self, token: Token, outcome: Result<(), Fault>) {
        assert!(self.outcomes.insert(token.0, outcome).is_none(), "{token:?} finished twice");
    }

    /// Returns whether anything happened.
    pub fn poll(&mut self) -> bool {
        let mut finished = Vec::new();
        let happened = self.transport().poll(&mut finished).unwrap() || !finished.is_empty();
        for completion in finished {
            self.record(Token(completion.token as usize), completion.outcome);
        }
        happened
    }

    pub fn poll_for(&mut self, time: Duration) {
        let start = Instant::now();
        until("time to pass", || {
            while self.poll() {}
            start.elapsed() > time
        });
    }

    /// Sleeps as the transport advises. Returns false if nothing woke it within `limit`.
    pub fn sleep(&mut self, limit: Duration) -> bool {
        match self.transport().rest() {
            Rest::No => {}
            Rest::Briefly => thread::sleep(Duration::from_micros(50)),
            Rest::UntilWoken => {
                let Some(fd) = self.transport().wakeup().map(|fd| fd.as_raw_fd()) else {
                    let Alarm(is_set, changed) = &*self.alarm;
                    let waited = changed.wait_timeout_while(is_set.lock().unwrap(), limit, |is_set| !*is_set);
                    return std::mem::take(&mut waited.unwrap().0);
                };
                let mut entry = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
                // SAFETY: one valid entry.
                return unsafe { libc::poll(&mut entry, 1, limit.as_millis() as i32) } != 0;
            }
        }
        true
    }

    /// How the transfer ended, if it has.
    pub fn outcome(&self, token: Token) -> Option<Result<(), Fault>> {
        self.outcomes.get(&token.0).cloned()
    }

    /// Sleeps whenever it may, so that every test also looks for lost wake-ups.
    pub fn wait(&mut self, token: Token) -> Result<(), Fault> {
        let start = Instant::now();
        loop {
            if let Some(outcome) = self.outcome(token) {
                return outcome;
            }
            let woken = self.poll() || self.sleep(PATIENCE);
            assert!(woken && start.elapsed() < PATIENCE, "rank {} waited in vain for {token:?}", self.rank);
        }
    }

    /// Waits for a send, and spoils its buffer, which the transport has no more right to.
    pub fn finish(&mut self, send: Token) {
        self.wait(send).unwrap();
        self.buffers[send.0].fill(0);
    }

    /// Waits for a receive, and checks that it holds `message` and nothing else.
    pub fn check(&mut self, receive: Token, peer: usize, message: Message) {
        self.wait(receive).unwrap();
        let expected = message.filled(peer, self.rank);
        let (front, back) = self.buffer(receive).split_at(expected.len());
        assert!(front == expected, "{message:?} from rank {peer} arrived damaged");
        assert!(back.iter().all(|&byte| byte == BLANK), "{message:?} overran");
    }

    /// The memory of a transfer, with its margins.
    pub fn buffer(&self, token: Token) -> &[u8] {
        &self.buffers[token.0]
    }

    pub fn send_now(&mut self, peer: usize, message: Message) {
        let send = self.send(peer, message);
        self.finish(send);
    }

    pub fn receive_now(&mut self, peer: usize, message: Message) {
        let receive = self.receive(peer, message);
        self.check(receive, peer, message);
    }

    /// Sends and receives `message` at once.
    pub fn exchange(&mut self, peer: usize, message: Message) {
        let send = self.send(peer, message);
        self.receive_now(peer, message);
        self.finish(send);
    }

    /// A barrier, at which the transport is polled.
    pub fn meet(&mut self) {
        self.gather(self.transport.is_some());
    }

    /// A barrier, at which the transport gets no call.
    pub fn meet_outside(&mut self) {
        self.gather(false);
    }

    fn gather(&mut self, polling: bool) {
        self.meetings += 1;
        self.arrivals.fetch_add(1, Ordering::AcqRel);
        until("the other ranks", || {
            while polling && self.poll() {}
            self.arrivals.load(Ordering::Acquire) >= self.meetings * self.size
        });
    }
}
