//! `oxccl info`.

use std::fmt::Write;
use std::io;
use std::process::ExitCode;

use anyhow::{Context, Result};
use oxccl::{Launcher, Settings, internal};

/// Empty if the source came with no record of it.
const COMMIT: &str = env!("BUILD_COMMIT");

pub fn version() -> String {
    let commit = if COMMIT.is_empty() { String::new() } else { format!(" (commit {COMMIT})") };
    format!("oxccl {}{commit}", oxccl::VERSION)
}

pub fn main() -> Result<ExitCode> {
    let settings = Settings::from_env()?;
    let launcher = Launcher::detect()?.map_or("none".into(), |launcher| launcher.to_string());
    let mut text = version();
    write!(text, "\n\nLauncher\n  {launcher}\n\nBackends\n")?;
    for backend in internal::backends(&settings) {
        writeln!(text, "  {:<6} {:<10} {}", backend.name, backend.role, backend.detail)?;
    }
    for backend in oxccl::device_backends() {
        writeln!(text, "\nDevices of {backend}")?;
        match oxccl::devices(backend) {
            Ok(devices) => {
                for (index, device) in devices.iter().enumerate() {
                    writeln!(text, "  {index}: {}", device.name())?;
                }
            }
            Err(error) => writeln!(text, "  none: {error}")?,
        }
    }
    text += "\nSettings\n";
    for (setting, default) in settings.describe().iter().zip(Settings::default().describe()) {
        write!(text, "  {} = {}", setting.name, setting.value)?;
        if setting.value != default.value {
            write!(text, " (default: {})", default.value)?;
        }
        writeln!(text, "\n      {}\n      accepts {}", setting.meaning, setting.accepts)?;
    }
    crate::print(io::stdout(), &text).context("cannot write to standard output")?;
    Ok(ExitCode::SUCCESS)
}
