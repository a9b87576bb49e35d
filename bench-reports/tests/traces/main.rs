//! Traces, and `gdrkit bench workspace`.

use std::path::Path;
use std::process::{Command, Output};

use gdrkit_bench::trace::{Event, Trace};
use rstest::rstest;
use serde_json::{Value, json};

const CLEAN: &str =
    "op,id,bytes,stream\nalloc,0,1000,0\nstep,,,\nalloc,1,24,7\nfree,0,1000,0\nalloc,2,8,0\n";

fn parse(bytes: impl Into<Vec<u8>>) -> Result<Trace, String> {
    Trace::parse(bytes.into()).map_err(|error| format!("{error:#}"))
}

fn pickle(value: Value) -> Vec<u8> {
    serde_pickle::to_vec(&value, Default::default()).unwrap()
}

fn bench(arguments: &[&str]) -> Output {
    let common = [
        "bench",
        "workspace",
        "--sim",
        "h100-ndr",
        "--nodes",
        "1",
        "--gpus-per-node",
        "1",
        "-n",
        "2",
        "--json",
        "-",
    ];
    Command::new(env!("CARGO_BIN_EXE_gdrkit")).args(common).args(arguments).output().unwrap()
}

#[test]
fn a_table_is_read_with_dense_slots_and_streams() {
    let trace = parse(CLEAN).unwrap();
    let alloc = |slot, stream, bytes| Event::Alloc { slot, stream, bytes };
    assert_eq!(
        trace.events,
        [alloc(0, 0, 1000), Event::Step, alloc(1, 1, 24), Event::Free { slot: 0 }, alloc(0, 0, 8)]
    );
    assert_eq!((trace.slots, trace.streams, trace.peak_live_bytes), (2, 2, 1024));
}

#[rstest]
#[case::windows(format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")))]
#[case::semicolons_and_capitals(CLEAN.replace(',', ";").to_uppercase())]
#[case::tabs(CLEAN.replace(',', "\t"))]
#[case::spaces_and_empty_rows(CLEAN.replace(',', " , ").replace('\n', "\n\n,,,\n"))]
#[case::log_lines_above(format!("recording, please wait\n\n{CLEAN}"))]
#[case::pandas(",op,id,bytes,stream\n0,alloc,0.0,1000.0,0.0\n1,step,,,\n2,alloc,1.0,24.0,7.0\n3,free,0.0,,\n4,alloc,2.0,8.0,0.0".into())]
fn a_table_may_be_saved_in_other_ways(#[case] text: String) {
    assert_eq!(parse(text), parse(CLEAN));
}

#[rstest]
#[case("free,9,8,0", "line 8: block 9 is freed, but is not allocated")]
#[case("alloc,1,8,0", "line 8: block 1 is allocated again")]
#[case("free,1,25,0", "line 8: block 1 has 24 bytes, and is freed with 25")]
#[case("alloc,3,-1,0", "line 8: the size \"-1\" is not a whole number")]
#[case("alloc,3,1.5E+08,0", "line 8: the size \"1.5E+08\" is not a whole number")]
#[case("alloc,3,1,024,0", "line 8: it has more cells than the header")]
#[case("alloc,3,99999999999999999,0", "above the limit of 16 TiB")]
#[case("alloc,,8,0", "line 8: the id is missing")]
#[case("realloc,1,8,0", "line 8: the op \"realloc\" is not alloc, free or step")]
fn a_bad_row_is_named_with_its_line(#[case] row: &str, #[case] message: &str) {
    for ending in ["", "\n"] {
        let error = parse(format!("{CLEAN}\n{row}{ending}")).unwrap_err();
        assert!(error.contains(message), "{error}");
    }
}

#[rstest]
#[case::empty(vec![], "header op,id,bytes,stream")]
#[case::only_a_header(b"op,id,bytes,stream\n".to_vec(), "no allocations")]
#[case::another_pickle(pickle(json!([1, 2])), "not a PyTorch memory snapshot")]
#[case::a_cut_pickle(pickle(json!({"device_traces": []}))[..9].to_vec(), "damaged")]
#[case::a_pickled_object(b"\x80\x02ccollections\nCounter\n)R.".to_vec(), "plain data")]
#[case::no_history(pickle(json!({"segments": [], "device_traces": [[]]})), "_record_memory_history")]
fn what_is_no_trace_is_refused(#[case] bytes: Vec<u8>, #[case] message: &str) {
    let error = parse(bytes).unwrap_err();
    assert!(error.contains(message), "{error}");
}

#[test]
fn a_real_snapshot_has_its_optimizer_steps() {
    let trace = Trace::load(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("../ci/workspace/traces/mlp-snapshot.pickle"),
    )
    .unwrap();
    let count = |kind: fn(&&Event) -> bool| trace.events.iter().filter(kind).count();
    assert_eq!(
        (trace.allocations(), count(|event| matches!(event, Event::Free { .. }))),
        (197, 188)
    );
    assert_eq!(count(|event| **event == Event::Step), 4);
}

#[test]
fn a_snapshot_whose_history_starts_late_includes_the_older_blocks() {
    let entry =
        |action, addr, size| json!({"action": action, "addr": addr, "size": size, "stream": 0});
    let block = |address, size| json!({"address": address, "requested_size": size, "state": "active_allocated"});
    let history = [
        entry("alloc", 3, 1),
        entry("free_requested", 2, 20),
        entry("free_completed", 2, 20),
        json!({"action": "oom"}),
    ];
    let segment = json!({"device": 1, "blocks": [block(1, 300), block(3, 1)]});
    let trace =
        parse(pickle(json!({"segments": [segment], "device_traces": [[], history]}))).unwrap();
    assert_eq!((trace.allocations(), trace.peak_live_bytes), (3, 321));
}

#[test]
fn the_built_in_trace_ends_tight_and_without_driver_calls() {
    let output = bench(&[]);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let result = &serde_json::from_slice::<Value>(&output.stdout).unwrap()["results"][0];
    let figure = |name: &str| result[name].as_f64().unwrap();
    assert_eq!(figure("peak_live_bytes"), Trace::built_in().peak_live_bytes as f64);
    assert!(
        (1.0..=1.02).contains(&(figure("steady_reserved_bytes") / figure("peak_live_bytes"))),
        "{result}"
    );
    assert_eq!(figure("steady_driver_calls"), 0.0);
    let drawn = result["timeline"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|sample| sample["live_bytes"].as_u64());
    assert_eq!(drawn.max(), result["peak_live_bytes"].as_u64());
}

#[rstest]
#[case::too_large("op,id,bytes,stream\nalloc,0,1000000000000,0", "does not fit")]
#[case::broken("op,id,bytes,stream\nfree,0,1,0", "line 2")]
fn a_trace_that_cannot_run_is_bad_input(#[case] text: &str, #[case] message: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let output = bench(&["--trace", file.path().to_str().unwrap()]);
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(2) && error.contains(message), "{error}");
}
