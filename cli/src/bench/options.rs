//! The flags of `oxccl bench`. Those that nccl-tests has keep their names, except `-n`.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use oxccl::backend::ReduceOp;
use oxccl::{DataType, internal};

use super::collective::Collective;
use crate::launch::parse_ranks;

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Options {
    /// all-reduce, reduce, reduce-scatter, all-gather, broadcast, gather, scatter, all-to-all, send-recv or
    /// barrier; a list with commas, or all
    #[arg(default_value = "all-reduce", value_parser = collectives)]
    pub collectives: List<Collective>,
    /// Start N ranks on this host [default: be one rank under a launcher, else one a CPU, from 2 to 8]
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_ranks)]
    pub ranks: Option<usize>,
    /// The first size, such as 8, 4K or "1 MiB" [default: 8]
    #[arg(short = 'b', long, alias = "min-bytes", value_name = "SIZE", value_parser = size)]
    pub minbytes: Option<usize>,
    /// The limit on sizes [default: 64M, or less with over 8 ranks]
    #[arg(short = 'e', long, alias = "max-bytes", value_name = "SIZE", value_parser = size)]
    pub maxbytes: Option<usize>,
    /// Multiply each size by this to get the next
    #[arg(short = 'f', long, alias = "step-factor")]
    #[arg(value_name = "FACTOR", default_value = "2", value_parser = factor)]
    pub stepfactor: usize,
    /// Add this to each size to get the next
    #[arg(short = 'i', long, alias = "step-bytes")]
    #[arg(value_name = "SIZE", value_parser = step, conflicts_with = "stepfactor")]
    pub stepbytes: Option<usize>,
    /// These sizes and no others, such as 8,1000,3M
    #[arg(short = 's', long, value_name = "SIZES", value_parser = sizes)]
    #[arg(conflicts_with_all = ["minbytes", "maxbytes", "stepfactor", "stepbytes"])]
    pub sizes: Option<List<usize>>,
    /// i8, u8, i16, u16, i32, u32, i64, u64, f16, bf16, f32, f64, f8e4m3 or f8e5m2; a list, or all
    #[arg(short = 'd', long, value_name = "TYPES", default_value = "f32", value_parser = data_types)]
    pub datatype: List<DataType>,
    /// sum, prod, min, max, avg, premulsum, and, or, xor, wrapavg; a list, or all
    #[arg(short = 'o', long, value_name = "OPS", default_value = "sum", value_parser = ops)]
    pub op: List<ReduceOp>,
    /// The root, where there is one; a list, or all
    #[arg(short = 'r', long, value_name = "RANKS", default_value = "0", value_parser = roots)]
    pub root: Roots,
    /// Calls before the timed ones
    #[arg(
        short = 'w',
        long = "warmup-iters",
        alias = "warmup_iters",
        value_name = "COUNT",
        default_value = "5"
    )]
    pub warmup: u64,
    /// Timed calls for each figure [default: as many as fill --time]
    #[arg(long, value_name = "COUNT")]
    pub iters: Option<NonZeroU64>,
    /// About how long to measure each figure for
    #[arg(long)]
    #[arg(value_name = "DURATION", default_value = "50ms", value_parser = duration, conflicts_with = "iters")]
    pub time: Duration,
    /// Time each call as an application meets it: on a rewritten input, after a barrier. A figure is the
    /// median of the slowest rank's times [default: the mean of calls back to back]
    #[arg(long)]
    per_call: bool,
    /// Like --per-call, with one rank in turn this late. The time counts from its arrival
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub late: Option<Duration>,
    /// Time only calls in place, where a collective has them
    #[arg(long, conflicts_with = "out_of_place")]
    pub in_place: bool,
    /// Time only calls out of place
    #[arg(long)]
    pub out_of_place: bool,
    /// Do not measure the machine's limits
    #[arg(long)]
    pub no_limits: bool,
    /// Put the buffers in a registered window, which peers read with no copy
    #[arg(long)]
    pub windows: bool,
    /// Put the buffers on a GPU: cuda, level-zero or opencl, and after a colon which one [default: each rank
    /// of a host takes the next]
    #[arg(long, value_name = "BACKEND[:INDEX]", value_parser = device, conflicts_with = "windows")]
    pub device: Option<DeviceChoice>,
    /// Do not pin the ranks, even if each could have a CPU
    #[arg(long)]
    pub no_pin: bool,
    /// Also write the results as JSON. With -, they go to standard output and the table to standard error
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    #[arg(long, hide = true)]
    pub as_rank: bool,
}

impl Options {
    pub fn per_call(&self) -> bool {
        self.per_call || self.late.is_some()
    }
}

/// Under this alias, clap parses the list as one value.
type List<T> = Vec<T>;

#[derive(Clone)]
pub enum Roots {
    All,
    These(Vec<usize>),
}

#[derive(Clone)]
pub struct DeviceChoice {
    pub backend: &'static str,
    pub index: Option<usize>,
}

fn device(text: &str) -> Result<DeviceChoice, String> {
    let (name, index) = text.split_once(':').map_or((text, None), |(name, index)| (name, Some(index.trim())));
    let backends: Vec<_> = oxccl::device_backends().collect();
    if backends.is_empty() {
        return Err("this build has no backend for devices".into());
    }
    let canonical = |name: &str| match name {
        "ze" | "l0" | "xpu" => "levelzero".into(),
        "ocl" | "cl" => "opencl".into(),
        _ => name.into(),
    };
    let backend = find(name, &backends, |name| name, canonical)?;
    let parse = |index: &str| index.parse().map_err(|_| format!("{index:?} is not the index of a device"));
    Ok(DeviceChoice { backend, index: index.map(parse).transpose()? })
}

fn size(text: &str) -> Result<usize, &'static str> {
    internal::parse_size(text).ok_or("it must be a size such as 8, 4K, 64M or 1.5 GiB")
}

fn sizes(text: &str) -> Result<Vec<usize>, &'static str> {
    text.split(',').map(size).collect()
}

fn step(text: &str) -> Result<usize, &'static str> {
    Some(size(text)?).filter(|&step| step > 0).ok_or("a step must be at least 1 byte")
}

fn factor(text: &str) -> Result<usize, &'static str> {
    text.trim().parse().ok().filter(|&factor| factor >= 2).ok_or("it must be a whole number, 2 or more")
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    internal::parse_duration(text).ok_or("it must be a duration such as 200ms or 2s")
}

fn roots(text: &str) -> Result<Roots, &'static str> {
    if squeeze(text) == "all" {
        return Ok(Roots::All);
    }
    let ranks = text.split(',').map(|rank| rank.trim().parse()).collect::<Result<_, _>>();
    ranks.map(Roots::These).map_err(|_| "it must be a rank, a list of ranks, or all")
}

fn collectives(text: &str) -> Result<Vec<Collective>, String> {
    names(text, Collective::ALL, Collective::name, |name| name.replace("bcast", "broadcast"))
}

fn data_types(text: &str) -> Result<Vec<DataType>, String> {
    names(text, DataType::ALL, DataType::name, |name| match name {
        "half" => "f16".into(),
        "float" => "f32".into(),
        "double" => "f64".into(),
        "int" => "i32".into(),
        _ => name.replace("float", "f").replace("fp", "f").replace("uint", "u").replace("int", "i"),
    })
}

fn ops(text: &str) -> Result<Vec<ReduceOp>, String> {
    let canonical = |name: &str| match name {
        "product" => "prod".into(),
        "average" | "mean" => "avg".into(),
        "mulsum" => "premulsum".into(),
        _ => name.into(),
    };
    names(text, ReduceOp::ALL, ReduceOp::name, canonical)
}

/// Reads `all`, or a list of names that `canonical` turns from other spellings into ours.
fn names<T: Copy>(
    text: &str,
    all: &[T],
    name: fn(T) -> &'static str,
    canonical: fn(&str) -> String,
) -> Result<Vec<T>, String> {
    if squeeze(text) == "all" {
        return Ok(all.to_vec());
    }
    text.split(',').map(|given| find(given, all, name, canonical)).collect()
}

fn find<T: Copy>(
    given: &str,
    all: &[T],
    name: fn(T) -> &'static str,
    canonical: fn(&str) -> String,
) -> Result<T, String> {
    let wanted = canonical(&squeeze(given));
    all.iter().copied().find(|&item| squeeze(name(item)) == wanted).ok_or_else(|| {
        let known: Vec<_> = all.iter().map(|&item| name(item)).collect();
        format!("{:?} is not one of {}", given.trim(), known.join(", "))
    })
}

fn squeeze(text: &str) -> String {
    text.trim().to_ascii_lowercase().replace(['-', '_', ' ', '/'], "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_people_type_them() {
        use DataType::*;
        assert_eq!(
            data_types("Float, half,bfloat16,uint8,int64,fp32,float64,I16").unwrap(),
            [F32, F16, Bf16, U8, I64, F32, F64, I16]
        );
        assert_eq!(
            ops("Product,mean,mulsum").unwrap(),
            [ReduceOp::Product, ReduceOp::Average, ReduceOp::PreMulSum]
        );
        assert_eq!(
            collectives("AllReduce,all_to_all,bcast,send/recv").unwrap(),
            [Collective::AllReduce, Collective::AllToAll, Collective::Broadcast, Collective::SendRecv]
        );
        assert_eq!(data_types(" ALL ").unwrap(), DataType::ALL);
        assert!(data_types("f32,f8").unwrap_err().starts_with("\"f8\" is not one of i8, u8"));
    }
}
