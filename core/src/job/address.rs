//! Which of its addresses a rank listens on: always exactly one.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use super::settings::Plan;
use super::{JobError, Rendezvous};
use crate::Host;
use crate::backend::host::Interface;

/// Bridges that lead to this machine's containers and guests, not to other machines.
const LOCAL_BRIDGES: [&str; 5] = ["docker", "virbr", "veth", "br-", "cni"];

/// The address of the interface that the user chose, if any.
pub(super) fn chosen(host: &impl Host, plan: &Plan) -> Result<Option<IpAddr>, JobError> {
    let Some(name) = &plan.interface else {
        return Ok(None);
    };
    let interfaces = host.interfaces()?;
    let named = |it: &&Interface| it.name == *name || name.parse() == Ok(it.address);
    let address = best(interfaces.iter().filter(named).map(|it| it.address));
    address.map(Some).ok_or_else(|| {
        let mut names: Vec<&str> = interfaces.iter().map(|it| it.name.as_str()).collect();
        names.sort_unstable();
        names.dedup();
        JobError::Settings(format!(
            "no interface `{name}` is up with an address; this machine has {}",
            names.join(", ")
        ))
    })
}

/// Where rank 0 listens.
pub(super) fn of_root(host: &impl Host, plan: &Plan) -> Result<SocketAddr, JobError> {
    let (name, port) = match &plan.rendezvous {
        Some(Rendezvous::Address { host, port }) => (Some(host.as_str()), *port),
        _ => (None, 0),
    };
    let address = match (chosen(host, plan)?, name) {
        (Some(address), _) => address,
        (None, Some(name)) => {
            let addresses = resolve(host, name)?;
            let interfaces = host.interfaces()?;
            let mine = |address: &IpAddr| interfaces.iter().any(|it| it.address == *address);
            let address = best(addresses.iter().copied().filter(mine)).unwrap_or(addresses[0]);
            match address.is_loopback() && !plan.one_machine && means_outward(name) {
                true => outward(host)?,
                false => address,
            }
        }
        (None, None) if plan.one_machine => Ipv4Addr::LOCALHOST.into(),
        (None, None) => outward(host)?,
    };
    Ok(SocketAddr::new(address, port))
}

/// Whether a name is meant for other machines too, even if it resolves to loopback here. Debian
/// gives a machine's own name the address 127.0.1.1, on that machine only.
pub(super) fn means_outward(name: &str) -> bool {
    !name.starts_with("localhost") && name.parse::<IpAddr>().is_err()
}

/// The addresses of a name, the most promising first. There is at least one.
pub(super) fn resolve(host: &impl Host, name: &str) -> Result<Vec<IpAddr>, JobError> {
    let mut addresses = match name.parse() {
        Ok(address) => vec![address],
        Err(_) => host.resolve(name)?,
    };
    addresses.sort_by_key(preference);
    match addresses.is_empty() {
        true => Err(JobError::Settings(format!("`{name}` has no address"))),
        false => Ok(addresses),
    }
}

/// The address by which other machines most likely reach this one.
pub(super) fn outward(host: &impl Host) -> Result<IpAddr, JobError> {
    let mut interfaces = host.interfaces()?;
    interfaces.retain(|it| !LOCAL_BRIDGES.iter().any(|name| it.name.starts_with(name)));
    let named = host.resolve(&host.identity().host_name).unwrap_or_default();
    let addresses = interfaces.iter().map(|it| it.address);
    let address = addresses.min_by_key(|it| (preference(it), !named.contains(it)));
    Ok(address.unwrap_or(Ipv4Addr::LOCALHOST.into()))
}

fn best(addresses: impl Iterator<Item = IpAddr>) -> Option<IpAddr> {
    addresses.min_by_key(preference)
}

/// Less is better. A link-local IPv6 address cannot even be bound without its scope.
fn preference(address: &IpAddr) -> (bool, bool, bool) {
    let link_local = matches!(address, IpAddr::V6(it) if it.is_unicast_link_local());
    (link_local, address.is_loopback(), address.is_ipv6())
}
