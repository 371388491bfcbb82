//! The `threads` module of a build without the `rayon` feature.

use std::ops::Range;

use crate::Allowance;

pub enum Threads {}

impl Threads {
    pub fn new(_: Allowance) -> Option<Self> {
        None
    }

    pub fn split(&self, _: usize, _: usize, _: &(dyn Fn(Range<usize>) + Sync)) {
        match *self {}
    }
}
