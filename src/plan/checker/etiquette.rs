//! What an actor owes in one call, beyond a right output, so that errors are found and passed on.

use super::fault::{Verdict, require};
use super::order::Actor;

pub struct Etiquette {
    has_greeted: bool,
    /// By actor: whether its message 0, which says if and where it shares_input, has been awaited.
    heard: Vec<bool>,
    /// A lent input has been read since the last `Confirm`.
    has_borrowed: bool,
    /// The messages written since such a read.
    tainted: Vec<usize>,
}

impl Etiquette {
    pub fn new(actors: usize) -> Self {
        Self { has_greeted: false, heard: vec![false; actors], has_borrowed: false, tainted: Vec::new() }
    }

    pub fn hear(&mut self, writer: Actor, message: usize) {
        self.heard[writer] |= message == 0;
    }

    pub fn has_heard(&self, writer: Actor) -> Verdict {
        require!(self.heard[writer], NoGreeting, "message 0 of actor {writer} was not awaited");
        Ok(())
    }

    pub fn borrow(&mut self) {
        self.has_borrowed = true;
    }

    pub fn write(&mut self, message: usize) {
        self.tainted.extend(self.has_borrowed.then_some(message));
    }

    pub fn confirm(&mut self) {
        self.has_borrowed = false;
        self.tainted.clear();
    }

    pub fn signal(&mut self, message: usize) -> Verdict {
        require!(!self.tainted.contains(&message), Unconfirmed, "message {message} may hold reused memory");
        self.has_greeted |= message == 0;
        Ok(())
    }

    pub fn leave(&self, must_greet: bool) -> Verdict {
        require!(!self.has_borrowed, Unconfirmed, "the output may hold reused memory");
        require!(self.has_greeted || !must_greet, NoGreeting, "message 0 was not signalled");
        Ok(())
    }
}
