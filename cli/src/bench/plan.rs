//! Turns the flags into the calls to measure.

use std::iter;

use anyhow::{Result, ensure};
use oxccl::DataType;
use oxccl::backend::ReduceOp;

use super::collective::Collective;
use super::options::{Options, Roots};

/// A limit far beyond any useful run.
const MAX_CASES: usize = 1_000_000;

/// One row of the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Case {
    pub collective: Collective,
    pub data_type: DataType,
    pub op: Option<ReduceOp>,
    pub root: Option<usize>,
    /// The elements in a block.
    pub count: usize,
    /// The size of the largest buffer.
    pub bytes: usize,
}

/// At least one case.
pub fn cases(options: &Options, ranks: usize) -> Result<Vec<Case>> {
    let sizes = sizes(options, ranks)?;
    let roots = match &options.root {
        Roots::All => (0..ranks).collect(),
        Roots::These(roots) => roots.clone(),
    };
    for root in &roots {
        ensure!(*root < ranks, "root {root} is not among the {ranks} ranks");
    }
    let mut cases = Vec::new();
    for &collective in &options.collectives {
        let (name, before) = (collective.name(), cases.len());
        let series = series(options, collective, &roots);
        ensure!(!series.is_empty(), "{name}: and, or and xor are for integers; choose one with -d");
        for case in series {
            let unit = collective.blocks(ranks) * case.data_type.size();
            let counts =
                if options.sizes.is_some() { listed_counts(&sizes, unit) } else { counts(&sizes, unit) };
            cases.extend(counts.into_iter().map(|count| Case { count, bytes: count * unit, ..case }));
            ensure!(cases.len() <= MAX_CASES, "these flags ask for over {MAX_CASES} rows");
        }
        ensure!(cases.len() > before, "{name}: no size holds an element for each block; raise -e");
    }
    Ok(cases)
}

fn sizes(options: &Options, ranks: usize) -> Result<Vec<usize>> {
    if let Some(sizes) = &options.sizes {
        return Ok(sizes.clone());
    }
    let first = options.minbytes.unwrap_or(options.maxbytes.map_or(8, |limit| limit.min(8)));
    let limit = options.maxbytes.unwrap_or(((512 << 20) / ranks.max(8)).max(first));
    ensure!(first <= limit, "the first size (-b, {first} bytes) is over the limit (-e, {limit} bytes)");
    let next = |&size: &usize| match options.stepbytes {
        Some(step) => size.checked_add(step),
        None => Some(size.checked_mul(options.stepfactor)?.max(1)),
    };
    let sizes = iter::successors(Some(first), next).take_while(|&size| size <= limit);
    let sizes: Vec<_> = sizes.take(MAX_CASES + 1).collect();
    ensure!(sizes.len() <= MAX_CASES, "these flags ask for over {MAX_CASES} sizes; raise -i");
    Ok(sizes)
}

/// An empty case for each type, op and root that applies.
fn series(options: &Options, collective: Collective, roots: &[usize]) -> Vec<Case> {
    fn each_if<T: Copy>(applies: bool, values: &[T]) -> Vec<Option<T>> {
        if applies { values.iter().copied().map(Some).collect() } else { vec![None] }
    }
    let data_types = if collective == Collective::Barrier { &[DataType::U8] } else { &options.datatype[..] };
    let mut series = Vec::new();
    for &data_type in data_types {
        for op in each_if(collective.reduces(), &options.op) {
            if op.is_none_or(|op| op.supports(data_type)) {
                let case = |root| Case { collective, data_type, op, root, count: 0, bytes: 0 };
                series.extend(each_if(collective.has_root(), roots).into_iter().map(case));
            }
        }
    }
    series
}

/// A size that was named has a row, with at least one element in a block unless it is 0.
fn listed_counts(sizes: &[usize], unit: usize) -> Vec<usize> {
    match unit {
        0 => vec![0],
        _ => sizes.iter().map(|&size| (size / unit).max(size.min(1))).collect(),
    }
}

/// Sizes round down to whole units. One that rounds to nothing, or to the one before, is left out.
fn counts(sizes: &[usize], unit: usize) -> Vec<usize> {
    if unit == 0 {
        return vec![0];
    }
    let mut counts: Vec<_> =
        sizes.iter().filter(|&&size| size == 0 || size >= unit).map(|size| size / unit).collect();
    counts.dedup();
    counts
}
