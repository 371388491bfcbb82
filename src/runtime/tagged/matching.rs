//! Pairs tagged receives with messages by MPI's rules, in constant time for each.
//!
//! A message goes to the earliest posted receive that accepts it. If there is none it is *unexpected*, and
//! waits for the first receive that does.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

use oxccl_backend::mix;

use crate::plan::call::ANY_RANK;

/// A rank, or [`ANY_RANK`], and a tag.
pub(super) type Key = (usize, u64);

/// The index of a receive or a message. It is used again once that has been taken.
pub(super) type Id = u32;

const NONE: Id = Id::MAX;

pub(super) struct Matcher<Receive, Message> {
    /// Each with its key and its place in the order of posting.
    receives: Slab<(Key, u64, Receive)>,
    posted: Queues,
    posts: u64,
    messages: Slab<(Key, Message)>,
    /// Each message is in both: under its sender, and under [`ANY_RANK`].
    unexpected: [Queues; 2],
}

impl<Receive, Message> Default for Matcher<Receive, Message> {
    fn default() -> Self {
        let (posted, unexpected) = Default::default();
        Self { receives: Slab::new(), posted, posts: 0, messages: Slab::new(), unexpected }
    }
}

impl<Receive, Message> Matcher<Receive, Message> {
    /// Adds a receive that no unexpected message matches.
    pub fn post(&mut self, key: Key, receive: Receive) -> Id {
        self.posts += 1;
        let id = self.receives.insert((key, self.posts, receive));
        self.posted.push(key, id);
        id
    }

    /// The receive that a message with this sender and tag goes to.
    pub fn find_receive(&self, (sender, tag): Key) -> Option<Id> {
        let candidates = [sender, ANY_RANK].map(|rank| self.posted.first((rank, tag)));
        candidates.into_iter().flatten().min_by_key(|&id| self.receives.get(id).map(|(_, order, _)| order))
    }

    pub fn receive(&self, id: Id) -> Option<&Receive> {
        self.receives.get(id).map(|(.., receive)| receive)
    }

    /// The ids of all posted receives.
    pub fn receives(&self) -> impl Iterator<Item = Id> {
        (0..self.receives.entries.len() as Id).filter(|&id| self.receives.get(id).is_some())
    }

    /// Takes a receive that is posted.
    pub fn remove(&mut self, id: Id) -> Receive {
        let (key, _, receive) = self.receives.remove(id);
        self.posted.remove(key, id);
        receive
    }

    /// Adds a message that no posted receive matches.
    pub fn add_unexpected(&mut self, key: Key, message: Message) {
        let id = self.messages.insert((key, message));
        self.unexpected[0].push(key, id);
        self.unexpected[1].push((ANY_RANK, key.1), id);
    }

    /// Takes the earliest unexpected message that a receive with `key` accepts, and gives its sender.
    pub fn take_unexpected(&mut self, key: Key) -> Option<(usize, Message)> {
        let id = self.unexpected[usize::from(key.0 == ANY_RANK)].first(key)?;
        let (key, message) = self.messages.remove(id);
        self.unexpected[0].remove(key, id);
        self.unexpected[1].remove((ANY_RANK, key.1), id);
        Some((key.0, message))
    }
}

struct Slab<T> {
    entries: Vec<Option<T>>,
    free: Vec<Id>,
}

impl<T> Slab<T> {
    fn new() -> Self {
        Self { entries: Vec::new(), free: Vec::new() }
    }

    fn insert(&mut self, value: T) -> Id {
        let id = self.free.pop().unwrap_or_else(|| {
            self.entries.push(None);
            (self.entries.len() - 1) as Id
        });
        self.entries[id as usize] = Some(value);
        id
    }

    fn get(&self, id: Id) -> Option<&T> {
        self.entries.get(id as usize)?.as_ref()
    }

    fn remove(&mut self, id: Id) -> T {
        self.free.push(id);
        self.entries[id as usize].take().expect("the id is in use")
    }
}

/// A FIFO queue of ids for each key. They are doubly linked, so that an id can leave from anywhere.
#[derive(Default)]
struct Queues {
    /// The first and the last id of each queue that is not empty.
    ends: HashMap<Key, [Id; 2], BuildHasherDefault<KeyHasher>>,
    /// By id: the one before it, and the one after.
    links: Vec<[Id; 2]>,
}

impl Queues {
    fn first(&self, key: Key) -> Option<Id> {
        self.ends.get(&key).map(|&[first, _]| first)
    }

    fn push(&mut self, key: Key, id: Id) {
        if self.links.len() <= id as usize {
            self.links.resize(id as usize + 1, [NONE; 2]);
        }
        let [_, last] = self.ends.entry(key).or_insert([id, NONE]);
        self.links[id as usize] = [*last, NONE];
        if let Some([_, after]) = self.links.get_mut(*last as usize) {
            *after = id;
        }
        *last = id;
    }

    fn remove(&mut self, key: Key, id: Id) {
        let [before, after] = self.links[id as usize];
        if [before, after] == [NONE; 2] {
            self.ends.remove(&key);
            return;
        }
        let [first, last] = self.ends.get_mut(&key).expect("the id is in this queue");
        *self.links.get_mut(before as usize).map_or(first, |[_, after]| after) = after;
        *self.links.get_mut(after as usize).map_or(last, |[before, _]| before) = before;
    }
}

/// Keys come from the job's own ranks, so the hash need not resist an attacker.
#[derive(Default)]
struct KeyHasher(u64);

impl Hasher for KeyHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    fn write_u64(&mut self, word: u64) {
        self.0 = mix(self.0, word);
    }

    fn write_usize(&mut self, word: usize) {
        self.write_u64(word as u64);
    }

    /// The table uses the low bits, which one round leaves equal for tags that differ only in their highest.
    fn finish(&self) -> u64 {
        mix(self.0, 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_linear_search() {
        let (mut rng, mut matcher) = (fastrand::Rng::with_seed(1), Matcher::default());
        let (mut receives, mut messages) = (Vec::<(Key, Id, u32)>::new(), Vec::<(Key, u32)>::new());
        let accepts =
            |receive: Key, message: Key| receive.1 == message.1 && [message.0, ANY_RANK].contains(&receive.0);
        let mut matches = 0;
        for serial in 0..50_000 {
            let (rank, tag) = (rng.usize(..3), rng.u64(..3) << 62);
            // Receives and messages take turns to pile up.
            match rng.u32(..10) + serial / 500 % 2 * 3 {
                0 if !receives.is_empty() => {
                    let (_, id, expected) = receives.remove(rng.usize(..receives.len()));
                    assert_eq!(matcher.remove(id), expected);
                }
                ..7 => {
                    let key = (if rng.bool() { rank } else { ANY_RANK }, tag);
                    let found = messages.iter().position(|message| accepts(key, message.0));
                    let expected =
                        found.map(|index| messages.remove(index)).map(|(key, serial)| (key.0, serial));
                    assert_eq!(matcher.take_unexpected(key), expected);
                    match expected {
                        Some(_) => matches += 1,
                        None => receives.push((key, matcher.post(key, serial), serial)),
                    }
                }
                _ => {
                    let found = receives.iter().position(|receive| accepts(receive.0, (rank, tag)));
                    let expected = found.map(|index| receives.remove(index).2);
                    assert_eq!(matcher.find_receive((rank, tag)).map(|id| matcher.remove(id)), expected);
                    if expected.is_none() {
                        matcher.add_unexpected((rank, tag), serial);
                        messages.push(((rank, tag), serial));
                    }
                }
            }
            assert_eq!(matcher.receives().count(), receives.len());
        }
        assert!(matches > 1000, "{matches}");
    }
}
