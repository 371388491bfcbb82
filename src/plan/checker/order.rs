//! Happens-before, as vector clocks.

/// Something whose steps happen in order: a rank, or one end of a send between GPUs.
pub type Actor = usize;

/// What an actor does between two of its flags.
#[derive(Clone, Copy, Debug)]
pub struct Epoch {
    pub actor: Actor,
    time: u32,
}

/// The epochs that are certain to be over when its owner takes its next step.
#[derive(Clone)]
pub struct Clock {
    owner: Actor,
    times: Vec<u32>,
}

impl Clock {
    pub fn new(owner: Actor, actors: usize) -> Self {
        Self { owner, times: (0..actors).map(|actor| u32::from(actor == owner)).collect() }
    }

    pub fn now(&self) -> Epoch {
        Epoch { actor: self.owner, time: self.times[self.owner] }
    }

    pub fn follows(&self, epoch: Epoch) -> bool {
        self.times[epoch.actor] >= epoch.time
    }

    /// Ends an epoch, and returns what a flag raised now tells those who see it.
    pub fn release(&mut self) -> Self {
        let told = self.clone();
        self.times[self.owner] += 1;
        told
    }

    pub fn acquire(&mut self, told: &Self) {
        if !self.follows(told.now()) {
            for (own, &other) in self.times.iter_mut().zip(&told.times) {
                *own = other.max(*own);
            }
        }
    }
}
