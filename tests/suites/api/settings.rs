//! Settings as people type them.

use oxccl::Settings;

use crate::assert_refused;

#[track_caller]
fn reads_as(name: &str, spellings: &[&str], value: &str) {
    for spelling in spellings {
        let mut settings = Settings::default();
        settings.set(&format!(" {} ", name.to_lowercase()), spelling).unwrap();
        let shown = settings.describe().into_iter().find(|setting| setting.name == name).unwrap();
        assert_eq!(shown.value, value, "{name}={spelling:?}");
    }
}

#[test]
fn values_are_read_in_any_spelling() {
    reads_as("OXCCL_TIMEOUT", &["90", "90s", " 90 S\r\n", "1.5 MIN", "1m30s", "\"90s\"", "'90'"], "90 s");
    reads_as("OXCCL_TIMEOUT", &["off", "0", "0s", "None", "INF"], "off");
    reads_as("OXCCL_SPIN", &["200us", "200 µs", "0.2ms"], "200 us");
    reads_as("OXCCL_CHUNK", &["1M", "1m", "1 MiB", "1MB", "1024k", "1048576"], "1 MiB");
    reads_as("OXCCL_ALGO", &["two_shot", "Two-Shot", "TWO SHOT", "twoshot"], "two_shot");
    reads_as("OXCCL_ISA", &["avx2", "AVX-2", " Avx2 "], "avx2");
}

#[test]
fn what_is_shown_can_be_typed_back() {
    let mut settings = Settings::default();
    for shown in Settings::default().describe().iter().filter(|shown| shown.name != "OXCCL_LOG") {
        settings.set(shown.name, &shown.value).unwrap();
    }
    assert_eq!(settings.describe(), Settings::default().describe());
}

#[test]
fn a_bad_value_names_the_variable_and_what_it_accepts() {
    let mut settings = Settings::default();
    for (name, value, accepts) in [
        ("OXCCL_TIMEOUT", "soon", "a duration such as 30s, 500ms or 2h, or off"),
        ("OXCCL_SPIN", "-1ms", "a duration such as 200us or 5ms, or off"),
        ("OXCCL_CHUNK", "16383", "a size from 16 KiB to 2 MiB"),
        ("OXCCL_CHUNK", "1G", "a size from 16 KiB to 2 MiB"),
        ("OXCCL_ISA", "sse9", "one of auto, portable, avx2, avx512"),
    ] {
        assert_refused(settings.set(name, value), &format!("{name} is {value:?}, but must be {accepts}"));
    }
    let error = settings.set("OXCCL_ALGO", "magic").unwrap_err();
    assert!(
        error.message().starts_with("OXCCL_ALGO is \"magic\", but must be one of auto, one_shot"),
        "{error}"
    );
    assert_eq!(settings.describe(), Settings::default().describe());
}

#[test]
fn each_range_ends_where_the_manual_says() {
    let long = |bytes| "a".repeat(bytes);
    for (name, accepted, refused) in [
        ("OXCCL_TRACE_SIZE", ["4K", "1G"], ["4095", "1073741825"]),
        ("OXCCL_CHUNK", ["16K", "2M"], ["16383", "2097153"]),
        ("OXCCL_THREADS", ["1", "255"], ["-1", "256"]),
        ("OXCCL_HOST_TIMEOUT", ["2s", "off"], ["1999ms", "1s"]),
        ("OXCCL_HOST_ID", ["a", &long(4096)], [&long(4097), &long(100_000)]),
    ] {
        accepted.iter().for_each(|value| Settings::default().set(name, value).unwrap());
        for value in refused {
            assert!(Settings::default().set(name, value).is_err(), "{name}={value}");
        }
    }
}

#[test]
fn infinity_means_off_only_for_a_limit() {
    for name in ["OXCCL_SPIN", "OXCCL_THREADS", "OXCCL_KERNEL_COPY"] {
        assert!(Settings::default().set(name, "inf").is_err(), "{name}");
    }
}

#[test]
fn a_bad_value_is_quoted_short_and_on_one_line() {
    let error = Settings::default().set("OXCCL_CHUNK", &"é\n\x1b[2J".repeat(1000)).unwrap_err();
    assert!(error.message().len() < 300 && !error.message().contains(char::is_control), "{error}");
}

#[test]
fn a_name_that_cannot_be_set_is_refused() {
    let mut settings = Settings::default();
    assert_refused(settings.set("OXCCL_TIMOUT", "1s"), "\"OXCCL_TIMOUT\" is not a setting");
    assert_refused(settings.set("OXCCL_LOG", "info"), "OXCCL_LOG can be set only in the environment");
}

#[test]
fn a_huge_timeout_means_none() {
    for name in ["OXCCL_TIMEOUT", "OXCCL_HOST_TIMEOUT", "OXCCL_WARN_AFTER"] {
        for value in [
            "99999999999",
            "9223372036854775807",
            "18446744073709551616 ms",
            "999999999999d",
            &"9".repeat(99),
        ] {
            let mut settings = Settings::default();
            settings.set(name, value).unwrap();
            assert!(format!("{settings:?}").contains(&format!("{name}=off")), "{value}");
        }
    }
}

#[cfg(not(feature = "mpi"))]
#[test]
fn asking_for_mpi_says_how_to_get_it() {
    let (id, mut settings) = (oxccl::UniqueId::local().unwrap(), Settings::default());
    settings.set("OXCCL_TRANSPORT", "mpi").unwrap();
    let join = |rank| {
        let error = oxccl::Communicator::join_with(&id, rank, 2, &settings).unwrap_err();
        assert!(error.message().contains("--features mpi"), "{error}");
    };
    std::thread::scope(|scope| {
        scope.spawn(|| join(1));
        join(0);
    });
}
