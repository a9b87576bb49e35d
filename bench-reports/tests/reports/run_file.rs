//! What users have stored keeps opening.

use gdrkit_bench::run_file::{Kind, Run};
use gdrkit_bench::{size, verdict};
use proptest::prelude::*;
use rstest::rstest;
use serde_json::Value;

use crate::samples::{self, FORMAT_1};

/// Later releases may add fields, but must keep each stored one.
fn assert_keeps(stored: &Value, read: &Value, path: &str) {
    match stored {
        Value::Object(fields) => {
            for (name, field) in fields {
                assert_keeps(field, &read[name], &format!("{path}.{name}"));
            }
        }
        Value::Array(items) => {
            assert_eq!(Some(items.len()), read.as_array().map(Vec::len), "{path}");
            for (index, item) in items.iter().enumerate() {
                assert_keeps(item, &read[index], &format!("{path}[{index}]"));
            }
        }
        _ => assert_eq!(stored, read, "{path}"),
    }
}

#[test]
fn a_format_1_file_opens_whole() {
    let read = serde_json::to_value(Run::from_json(FORMAT_1).unwrap()).unwrap();
    assert_keeps(&serde_json::from_str(FORMAT_1).unwrap(), &read, "");
}

#[test]
fn a_file_with_only_the_required_fields_and_an_unknown_one_opens() {
    let run = Run::from_json(
        r#"{"format": 1, "simulated": true, "seed": 1, "trace_hash": "9f2c", "later": [], "results": [
          {"name": "all-reduce", "ranks": 16, "messages": 480, "points": [
            {"bytes": 1048576, "time_us": 61.2, "gb_per_s": 17.1, "busbw_gb_per_s": 32.1, "wrong": 0}]},
          {"name": "workspace", "ns_per_pair": 31.0, "peak_live_bytes": 1000,
           "peak_reserved_bytes": 1060, "steady_reserved_bytes": 1010}]}"#,
    )
    .unwrap();
    assert_eq!(run.results[0].kind(), Kind::Collective);
    assert_eq!(run.results[1].allocator.as_ref().unwrap().steady_reserved_bytes, 1010);
    assert!(!run.failed());
}

#[rstest]
#[case(r#""format": 1"#, r#""format": 2"#, "use a newer gdrkit")]
#[case(r#""simulated": false,"#, "", "missing field `simulated`")]
#[case(r#""time_us": 0.2"#, r#""time_us": 0"#, "1024 bytes has a time that is not above 0")]
#[case(r#""time_us": 0.2"#, r#""time_us": "fast""#, "at line 40")]
#[case(r#""from": 0, "to": 2"#, r#""from": 0, "to": 9"#, "endpoint that is not listed")]
#[case(r#""place": "mlx5_0""#, r#""run": 4"#, "run that is not listed")]
#[case(r#""ns_per_pair": 31.0"#, r#""ns_per_pair": "x""#, "ns_per_pair")]
fn a_damaged_file_is_refused_with_its_cause(
    #[case] good: &str,
    #[case] bad: &str,
    #[case] cause: &str,
) {
    let error = format!("{:#}", Run::from_json(&FORMAT_1.replacen(good, bad, 1)).unwrap_err());
    assert!(error.contains(cause), "{error}");
}

#[test]
fn joined_runs_come_apart_as_they_were() {
    let runs = [Run::from_json(FORMAT_1).unwrap(), samples::simulated(&[1.0, 2.0])];
    let joined = Run::from_json(&serde_json::to_string(&Run::join(&runs)).unwrap()).unwrap();
    assert!(joined.simulated);
    assert_eq!(joined.results.len(), 6);
    assert_eq!(joined.split(), runs);
}

#[test]
fn every_kind_of_failure_is_named() {
    let failures = verdict::failures(&Run::from_json(FORMAT_1).unwrap());
    let starts = [
        "Wrong results",
        "Finding: race",
        "all-reduce",
        "Suspect",
        "Partial",
        "rank 3",
        "Failed check",
        "Slow write-bw",
    ];
    assert_eq!(failures.len(), starts.len(), "{failures:#?}");
    for (failure, start) in failures.iter().zip(starts) {
        assert!(failure.starts_with(start), "{failure}");
    }
}

#[rstest]
fn what_is_no_size_is_refused(
    #[values("", "K", "1.5", "-1K", "nan", "1X", "99999999T", "1,024")] text: &str,
) {
    assert!(size::parse(text).is_err());
}

proptest! {
    #![proptest_config(samples::seeded(256))]

    #[test]
    fn a_printed_size_reads_back(bytes in 0u64..1 << 40, shift in 0..40) {
        let bytes = bytes >> shift;
        let read = size::parse(&size::format(bytes)).unwrap();
        prop_assert!(read.abs_diff(bytes) <= bytes / 150);
    }
}

#[rstest]
#[case(None, 49.0, "1 pair failed")]
#[case(Some(24.0), 49.0, "1 pair below 80%")]
fn a_bad_pair_fails_the_run_even_without_a_suspect(
    #[case] rate: Option<f64>,
    #[case] predicted: f64,
    #[case] failure: &str,
) {
    let mut run = Run {
        expectation: Run::from_json(FORMAT_1).unwrap().expectation,
        results: vec![samples::pairs(5)],
        ..Run::default()
    };
    assert!(!run.failed());
    run.results[0].pairs[0].gb_per_s = rate;
    run.results[0].pairs[0].predicted_gb_per_s = Some(predicted);
    assert!(run.failed() && verdict::failures(&run)[0].contains(failure));
}
