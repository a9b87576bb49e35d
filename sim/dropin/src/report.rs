//! Telling `gdrkit exec` what went wrong. It prints, because a program's own output may go nowhere.

use std::fs::File;
use std::io::{self, Write};

use gdrkit_sim::exec::{CHECK_VARIABLE, Incident, Report, Settings};
use gdrkit_sim::nic::Violation;
use gdrkit_sim::{Evidence, Finding, Severity};
use rustc_hash::FxHashSet;

use crate::caller::Caller;
use crate::symbols::describe;

/// Reports each mistake of a process once.
pub struct Reporter {
    settings: &'static Settings,
    checks: bool,
    seen: FxHashSet<(String, Vec<Caller>)>,
}

impl Reporter {
    pub fn new(settings: &'static Settings) -> Self {
        Self {
            settings,
            checks: std::env::var_os(CHECK_VARIABLE).is_none_or(|value| value != "0"),
            seen: FxHashSet::default(),
        }
    }

    pub fn violation(&mut self, violation: Violation<Caller>, severity: Severity) {
        let Violation { kind, summary, evidence } = violation;
        let callers = evidence.iter().map(|&(_, caller)| caller).collect();
        if !self.checks || !self.seen.insert((kind.to_string(), callers)) {
            return;
        }
        let mut identity = kind.to_string();
        let step = |(label, caller): (String, Caller)| {
            let place = describe(caller);
            identity.push_str(&place);
            let label = format!("{label}, in {place}, process {}", caller.pid);
            Evidence { label, site: None }
        };
        let evidence = evidence.into_iter().map(step).collect();
        let finding = Finding { kind, severity, summary, evidence, missing: None };
        let report = Report {
            kind: kind.to_string(),
            is_error: severity == Severity::Error,
            identity,
            text: finding.to_string(),
        };
        send(self.settings, &report);
    }

    /// Something about a call of `verb`.
    pub fn incident(&mut self, incident: Incident, verb: &str, summary: &str, caller: Caller) {
        let is_check = matches!(incident, Incident::InvalidCall | Incident::RefusedCall);
        // A missing feature is named once, wherever it is asked for.
        let (subject, callers) = match is_check {
            true => (format!("{incident} {verb}"), vec![caller]),
            false => (summary.to_owned(), Vec::new()),
        };
        if (self.checks || !is_check) && self.seen.insert((subject.clone(), callers)) {
            let place = describe(caller);
            let identity = if is_check { subject + &place } else { subject };
            let text = format!("{summary}\n   -  {verb}, in {place}, process {}", caller.pid);
            send(self.settings, &of_incident(incident, identity, &text));
        }
    }
}

/// Says that the library cannot work in this process.
pub fn broken(settings: &Settings, why: &str) {
    send(settings, &of_incident(Incident::Broken, why.to_owned(), why));
}

fn of_incident(incident: Incident, identity: String, text: &str) -> Report {
    let severity = match incident {
        Incident::InvalidCall | Incident::Broken => Severity::Error,
        Incident::RefusedCall | Incident::Unsupported => Severity::Warning,
    };
    Report {
        kind: incident.to_string(),
        is_error: severity == Severity::Error,
        identity,
        text: format!("{severity}[{incident}]: {text}\n"),
    }
}

fn send(settings: &Settings, report: &Report) {
    let write = || -> io::Result<()> {
        // As a reader too, it neither blocks nor raises SIGPIPE if the launcher has gone.
        let mut pipe = File::options().read(true).write(true).open(&settings.reports)?;
        pipe.lock()?;
        pipe.write_all((serde_json::to_string(report)? + "\n").as_bytes())
    };
    if write().is_err() {
        let _nowhere_left = io::stderr().write_all(report.text.as_bytes());
    }
}
