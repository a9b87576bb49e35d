//! Holding measured pairs against those of a simulated cluster.

use super::sheet::upper_median;
use crate::run_file::{Endpoint, Link, Measurement, Pair, Suspect};

/// The best that each endpoint did as a sender or receiver, by `rate`.
fn best_of_each(result: &Measurement, rate: impl Fn(&Pair) -> Option<f64>) -> Vec<Option<f64>> {
    let mut best = vec![None::<f64>; result.endpoints.len()];
    for pair in &result.pairs {
        for end in [pair.from, pair.to] {
            best[end] = best[end].into_iter().chain(rate(pair)).reduce(f64::max);
        }
    }
    best
}

/// Fills in each pair's predicted rate, and adds a suspect for each part that reaches less than
/// `min_share_pct` of it with every partner.
pub fn expect(result: &mut Measurement, predicted: &Measurement, min_share_pct: f64) {
    let of_link = |link| predicted.pairs.iter().filter(move |pair| pair.link == link);
    let typical = |link| upper_median(of_link(link).filter_map(|pair| pair.gb_per_s));
    let (typical_nic, typical_nvlink) = (typical(Link::Nic), typical(Link::NvLink));
    let best = best_of_each(predicted, |pair| pair.gb_per_s);
    // The cluster's NICs may have other names than the machine's.
    let of_port = |port: &Endpoint| {
        let ports = || predicted.endpoints.iter().zip(&best).filter(|(it, _)| it.nic.is_some());
        let alike = ports().find(|(it, _)| it.nic == port.nic && it.gpu == port.gpu);
        let alike = alike.or_else(|| ports().find(|(it, _)| it.gpu == port.gpu));
        alike.and_then(|(_, best)| *best).or(typical_nic)
    };
    for pair in &mut result.pairs {
        let (from, to) = (&result.endpoints[pair.from], &result.endpoints[pair.to]);
        pair.predicted_gb_per_s = if pair.link == Link::Nic {
            of_port(from).zip(of_port(to)).map(|(from, to)| from.min(to))
        } else {
            let gpus = |pair: &Pair| [pair.from, pair.to].map(|end| predicted.endpoints[end].gpu);
            let alike = of_link(pair.link).find(|other| gpus(other) == [from.gpu, to.gpu]);
            alike.and_then(|other| other.gb_per_s).or(typical_nvlink)
        };
    }

    let shares =
        best_of_each(result, |pair| Some(100.0 * pair.gb_per_s? / pair.predicted_gb_per_s?));
    for (part, share) in result.endpoints.iter().zip(shares) {
        let covers = |suspect: &Suspect| {
            let named = &suspect.part;
            let whole_node = named.gpu.is_none() && named.nic.is_none();
            named.host == part.host
                && (whole_node || (named.gpu, &named.nic) == (part.gpu, &part.nic))
        };
        if let Some(share) = share.filter(|&share| share < min_share_pct)
            && !result.suspects.iter().any(covers)
        {
            result.suspects.push(Suspect {
                part: part.clone(),
                reason: format!("at best {share:.0}% of the predicted rate, with any partner"),
            });
        }
    }
}
