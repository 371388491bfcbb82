//! What can be wrong with an algorithm.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Ranks differ in cost, algorithm or plan.
    Disagreement,
    /// A step reaches outside a buffer, a tier or the plan's messages.
    OutOfBounds,
    SplitElement,
    /// A step writes an input, or a peer's memory.
    ForeignWrite,
    /// A destination overlaps a source in a way that a queue does not allow.
    Overlap,
    /// A read and a write of the same place can happen in either order.
    Race,
    /// An output, or a source of a reduction, is not what the call defines.
    WrongContent,
    /// What was read from a peer's buffer is sent on before a release has confirmed it.
    Unconfirmed,
    /// Message 0 is not signalled, or not awaited by a rank that depends on it.
    NoGreeting,
    /// A message is released too early, out of order or never.
    BadRelease,
    /// A send and a receive that meet differ in length, or one meets nothing.
    Unpaired,
    /// A result is scaled, rounded, divided or ordered otherwise than promised, or differs among ranks.
    WrongArithmetic,
    Deadlock,
}

#[derive(Debug)]
pub struct Fault {
    pub rule: Rule,
    pub detail: String,
}

pub type Verdict<T = ()> = Result<T, Fault>;

impl Fault {
    /// Adds a line that says where it happened.
    pub fn within(self, place: std::fmt::Arguments<'_>) -> Self {
        Self { detail: format!("{}\n  in {place}", self.detail), ..self }
    }
}

/// Returns a fault of the named rule unless the condition holds.
macro_rules! require {
    ($condition:expr, $rule:ident, $($detail:tt)+) => {
        if !$condition {
            let rule = $crate::plan::checker::fault::Rule::$rule;
            return Err($crate::plan::checker::fault::Fault { rule, detail: format!($($detail)+) });
        }
    };
}
pub(crate) use require;
