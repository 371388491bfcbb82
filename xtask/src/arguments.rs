//! A command's arguments. `clap` would double the time that this crate takes to compile.

use std::ffi::OsString;
use std::path::{self, PathBuf};

use anyhow::{Error, Result, anyhow};
use lexopt::{Arg, Parser, ValueExt};

pub struct Arguments {
    parser: Parser,
    usage: String,
    last: String,
}

impl Arguments {
    pub fn new(words: &[OsString], usage: String) -> Self {
        Self { parser: Parser::from_args(words), usage, last: String::new() }
    }

    /// An option with its dashes and without its value, or any other word.
    pub fn next(&mut self) -> Result<Option<String>> {
        self.last = match self.parser.next()? {
            Some(Arg::Long(name)) => format!("--{name}"),
            Some(Arg::Short(letter)) => format!("-{letter}"),
            Some(Arg::Value(word)) => word.string()?,
            None => return Ok(None),
        };
        Ok(Some(self.last.clone()))
    }

    /// The last option's value. `what` describes it to a user who has left it out.
    pub fn value(&mut self, what: &str) -> Result<String> {
        let value = self.parser.value().and_then(ValueExt::string).ok();
        let value = value.filter(|value| !value.is_empty() && !value.starts_with('-'));
        value.ok_or_else(|| self.refuse(&format!("{} needs {what}", self.last)))
    }

    /// The same, as an absolute path.
    pub fn path(&mut self, what: &str) -> Result<PathBuf> {
        absolute(&self.value(what)?)
    }

    /// All that is left, as it was typed.
    pub fn rest(&mut self) -> Result<Vec<OsString>> {
        Ok(self.parser.raw_args()?.collect())
    }

    /// Fails if anything is left.
    pub fn end(mut self) -> Result<()> {
        self.next()?.map_or(Ok(()), |_| Err(self.unknown()))
    }

    /// The error for the last word.
    pub fn unknown(&self) -> Error {
        self.refuse(&format!("what is '{}'?", self.last))
    }

    pub fn refuse(&self, reason: &str) -> Error {
        anyhow!("{reason}\n{}", self.usage)
    }
}

pub fn absolute(typed: &str) -> Result<PathBuf> {
    // The shell leaves the tilde of --out=~/x alone.
    match typed.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => Ok(home.join(rest)),
        None => Ok(path::absolute(typed)?),
    }
}
