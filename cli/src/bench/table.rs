//! The table. Its columns are those of nccl-tests, in their order, and then the algorithm and the limits.

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result};

use super::json::Setup;
use super::measure::{Figures, Row};
use super::plan::Case;

const HEADINGS: &str = "\
#                                                        out-of-place                        in-place
#       size       count  type     redop  root       time   algbw   busbw #wrong       time   algbw   busbw #wrong  algorithm
#        (B)  (elements)                             (us)  (GB/s)  (GB/s)              (us)  (GB/s)  (GB/s)
";

/// These are appended to the other headings.
const LIMIT_HEADINGS: [&str; 3] =
    ["  a core's copy  share of limit", "    own    peer     out      in", " (GB/s)  (GB/s)     (%)     (%)"];
const LIMITS_COLUMN: usize = 126;

pub struct Table {
    /// `None` once its reader has gone.
    stream: Option<Box<dyn Write>>,
    collective: &'static str,
    progress_shown: bool,
}

impl Table {
    pub fn new(stream: Box<dyn Write>) -> Self {
        Self { stream: Some(stream), collective: "", progress_shown: false }
    }

    pub fn is_read(&self) -> bool {
        self.stream.is_some()
    }

    pub fn start(&mut self, setup: &Setup) -> Result<()> {
        let Setup { version, ranks, .. } = setup;
        let buffers = setup.device.unwrap_or(if setup.windows { "windows" } else { "ordinary memory" });
        let pinned = if setup.pinned { "pinned" } else { "not pinned" };
        let mut text = format!("# oxccl {version}, ranks: {ranks} ({pinned}), buffers: {buffers}\n");
        if setup.method == "per-call" {
            let late = setup.late_us.map_or(String::new(), |late| format!(", with one rank {late} us late"));
            text += &format!("# each call is timed on its own{late}\n");
        }
        text.extend(setup.round_trip_us.map(|trip| format!("# a cache line's round trip: {trip:.3} us\n")));
        text.extend(setup.backends.iter().map(|(name, detail)| format!("# {name}: {detail}\n")));
        self.print(&text)
    }

    /// Says on a terminal what is being measured. The next output erases it.
    pub fn show_progress(&mut self, case: &Case, done: usize, total: usize) {
        self.erase_progress();
        if io::stderr().is_terminal() {
            let line = format!("[{}/{total}] {}, {} bytes\r", done + 1, case.collective.name(), case.bytes);
            self.progress_shown = io::stderr().write_all(line.as_bytes()).is_ok();
        }
    }

    pub fn add(&mut self, row: &Row) -> Result<()> {
        let limits = limit_columns(row);
        if self.collective != row.collective {
            self.collective = row.collective;
            let line = |(heading, more)| join(heading, limits.as_ref().map(|_| more));
            let headings: String = HEADINGS.lines().zip(LIMIT_HEADINGS).map(line).collect();
            self.print(&format!("#\n# {}\n{headings}", row.collective))?;
        }
        let mut algorithms: Vec<_> = row.figures().map(|figures| figures.algorithm.unwrap_or("-")).collect();
        algorithms.dedup();
        let figures = format!(
            "{:>12} {:>11} {:>5} {:>9} {:>5} {} {}  {}",
            row.bytes,
            row.count,
            row.data_type.unwrap_or("none"),
            row.op.unwrap_or("none"),
            row.root.map_or(-1, |root| root as isize),
            columns(row.out_of_place.as_ref()),
            columns(row.in_place.as_ref()),
            algorithms.join("/"),
        );
        self.print(&join(&figures, limits.as_deref()))
    }

    /// Scripts look for these two lines under nccl-tests' names.
    pub fn finish(&mut self, rows: &[Row], wrong: u64) -> Result<()> {
        let with_data = rows.iter().filter(|row| row.bytes > 0).flat_map(Row::figures);
        let bandwidths: Vec<_> = with_data.map(|figures| figures.busbw_gb_per_s).collect();
        let mean = bandwidths.iter().fold(0.0, |sum, each| sum + each) / bandwidths.len().max(1) as f64;
        let verdict = if wrong == 0 { "OK" } else { "FAILED" };
        self.print(&format!(
            "#\n# Out of bounds values : {wrong} {verdict}\n# Avg bus bandwidth    : {mean:.3}\n"
        ))
    }

    fn print(&mut self, text: &str) -> Result<()> {
        self.erase_progress();
        if let Some(mut stream) = self.stream.take()
            && crate::print(&mut stream, text).context("cannot write the table")?
        {
            self.stream = Some(stream);
        }
        Ok(())
    }

    fn erase_progress(&mut self) {
        if std::mem::take(&mut self.progress_shown) {
            let _ = io::stderr().write_all(b"\x1b[2K");
        }
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        self.erase_progress();
    }
}

fn join(start: &str, limits: Option<&str>) -> String {
    limits.map_or_else(|| format!("{start}\n"), |limits| format!("{start:LIMITS_COLUMN$}{limits}\n"))
}

fn limit_columns(row: &Row) -> Option<String> {
    let cell = |value: Option<f64>, digits| value.map_or("-".into(), |value| format!("{value:.digits$}"));
    let own = cell(row.copies.map(|copies| copies.own_gb_per_s), 1);
    let peer = cell(row.copies.map(|copies| copies.peer_gb_per_s), 1);
    let percent = |figures: &Option<Figures>| Some(figures.as_ref()?.share_of_limit? * 100.0);
    let [out_of_place, in_place] =
        [&row.out_of_place, &row.in_place].map(|figures| cell(percent(figures), 0));
    let has_limits = row.figures().any(|figures| figures.limit_us.is_some());
    has_limits.then(|| format!(" {own:>6} {peer:>7} {out_of_place:>7} {in_place:>7}"))
}

fn columns(figures: Option<&Figures>) -> String {
    match figures {
        Some(Figures { time_us, algbw_gb_per_s: algbw, busbw_gb_per_s: busbw, wrong, .. }) => {
            format!("{time_us:>10.2} {algbw:>7.2} {busbw:>7.2} {wrong:>6}")
        }
        None => format!("{0:>10} {0:>7} {0:>7} {0:>6}", "N/A"),
    }
}
