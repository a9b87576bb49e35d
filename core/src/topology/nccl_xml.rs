//! The reader of NCCL's topology XML: full dumps, and the skeletons that cloud vendors ship.

use std::str::FromStr;

use roxmltree::{Document, Node};

use super::{
    MAX_DEVICES, MAX_NESTING, PcieLink, Topology, TopologyBuilder, TopologyError, TopologyGpu,
    TopologyNic, VertexId,
};

const BRIDGE_CLASS: &str = "0x0604";
const NVSWITCH_CLASS: &str = "0x068000";
const GPU_CLASS: &str = "0x03";
const NIC_CLASS: &str = "0x02";
/// Room for [`MAX_DEVICES`] devices, each behind switches of its own.
const MAX_VERTICES: usize = 8 * MAX_DEVICES;

type Result<T> = std::result::Result<T, TopologyError>;

/// Reads the `<system>` element of `text`, or gives `None` if there is no such XML.
pub(super) fn read(text: &str) -> Option<Result<Topology>> {
    let start = element_start(text, "system")?;
    const END: &str = "</system>";
    let length = text[start..].find(END).map(|at| at + END.len());
    let xml = &text[start..length.map_or(text.len(), |length| start + length)];
    Some(read_system(xml, line_of(text, start) - 1))
}

/// Where `<name` first starts a tag that is not inside a comment.
fn element_start(text: &str, name: &str) -> Option<usize> {
    tags(text).find_map(|(at, tag)| {
        let rest = tag[1..].strip_prefix(name)?;
        let ends_name = |c: char| c.is_whitespace() || c == '>' || c == '/';
        (rest.is_empty() || rest.starts_with(ends_name)).then_some(at)
    })
}

/// Each `<` outside comments, with the text up to the next one.
fn tags(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let mut next = 0;
    std::iter::from_fn(move || {
        loop {
            let at = next + text[next..].find('<')?;
            if text[at..].starts_with("<!--") {
                next = at + text[at..].find("-->")?;
            } else {
                next = text[at + 1..].find('<').map_or(text.len(), |n| at + 1 + n);
                return Some((at, &text[at..next]));
            }
        }
    })
}

/// The XML parser recurses, so the depth is checked before it runs.
fn first_too_deep(xml: &str) -> Option<usize> {
    let mut depth = 0_usize;
    tags(xml).find_map(|(at, tag)| {
        let mut quote = None;
        let end = tag.find(|c| match quote {
            Some(open) => {
                quote = (c != open).then_some(open);
                false
            }
            None => {
                quote = matches!(c, '"' | '\'').then_some(c);
                c == '>'
            }
        });
        if tag.starts_with("</") {
            depth = depth.saturating_sub(1);
        } else if !tag[..end.unwrap_or(0)].ends_with(['/', '?']) {
            depth += 1;
        }
        (depth > MAX_NESTING).then_some(at)
    })
}

fn line_of(text: &str, offset: usize) -> usize {
    text[..offset].matches('\n').count() + 1
}

fn read_system(xml: &str, lines_above: usize) -> Result<Topology> {
    if let Some(at) = first_too_deep(xml) {
        let reason = format!("elements are nested more than {MAX_NESTING} deep");
        return Err(TopologyError::at(lines_above + line_of(xml, at), reason));
    }
    let document = Document::parse(xml).map_err(|error| {
        use roxmltree::Error::{UnclosedRootNode, UnexpectedEndOfStream};
        if matches!(error, UnclosedRootNode | UnexpectedEndOfStream) {
            let line = lines_above + xml.trim_end().lines().count();
            return TopologyError::at(line, "the XML ends before </system>");
        }
        let place = format!(" at {}", error.pos());
        let reason = format!("broken XML: {}", error.to_string().replace(&place, ""));
        TopologyError::at(lines_above + error.pos().row as usize, reason)
    })?;
    let mut reader = Reader {
        builder: TopologyBuilder::new(),
        lines_above,
        gpus: Vec::new(),
        nics: Vec::new(),
        unidentified: 0,
    };
    reader.read_cpus(document.root_element())?;
    reader.finish()
}

/// A device that waits for its index, which depends on those after it.
struct Found<'a> {
    /// The `gpu` or `net` element. A skeleton has none.
    element: Option<Node<'a, 'a>>,
    dev: Option<u32>,
    bus_id: Option<String>,
    slot: VertexId,
    /// The `device` attribute of the `pci` element.
    product: Option<&'a str>,
}

struct Reader<'a> {
    builder: TopologyBuilder,
    lines_above: usize,
    gpus: Vec<Found<'a>>,
    nics: Vec<Found<'a>>,
    unidentified: usize,
}

impl<'a> Reader<'a> {
    fn read_cpus(&mut self, system: Node<'a, 'a>) -> Result<()> {
        if let Some(stray) = children(system, "pci").next() {
            return Err(self.error(stray, "<pci> must be inside a <cpu>"));
        }
        let Some(first) = children(system, "cpu").next() else {
            return Err(self.error(system, "<system> has no <cpu>, so it describes no machine"));
        };
        for cpu in children(system, "cpu") {
            if cpu.attribute("host_hash") != first.attribute("host_hash") {
                self.builder.note("the file describes several machines: only the first was read");
                continue;
            }
            let id = self.number::<i32>(cpu, "numaid")?;
            let numa = self.builder.add_numa_node(id.and_then(|id| id.try_into().ok()));
            // NCCL does not tell the host bridges of a NUMA node apart.
            let bridge = self.builder.add_host_bridge(numa);
            self.read_below(cpu, bridge)?;
            for nic in children(cpu, "nic") {
                let slot = self.builder.add_slot(bridge, "", PcieLink::default());
                self.read_ports(nic, slot, None)?;
            }
        }
        Ok(())
    }

    fn read_below(&mut self, element: Node<'a, 'a>, parent: VertexId) -> Result<()> {
        if parent > MAX_VERTICES {
            return Err(self.error(element, format!("more than {MAX_VERTICES} bridges")));
        }
        children(element, "pci").try_for_each(|pci| self.read_pci(pci, parent))
    }

    fn read_pci(&mut self, pci: Node<'a, 'a>, parent: VertexId) -> Result<()> {
        let text = |name| pci.attribute(name).unwrap_or_default();
        let (bus_id, class) = (text("busid"), text("class"));
        self.number::<u32>(pci, "link_width")?;
        let link = PcieLink::from_text(text("link_speed"), text("link_width"));
        let gpu = children(pci, "gpu").next();
        // Hand-written files put `net` straight into `pci`.
        let nic = children(pci, "nic").next().or(children(pci, "net").next().and(Some(pci)));
        let known_id = (!bus_id.is_empty()).then(|| bus_id.to_ascii_lowercase());
        if children(pci, "pci").next().is_some() || class.starts_with(BRIDGE_CLASS) {
            let switch = self.builder.add_switch(parent, bus_id, link);
            self.read_below(pci, switch)?;
        } else if gpu.is_some() || (nic.is_none() && class.starts_with(GPU_CLASS)) {
            let slot = self.builder.add_slot(parent, bus_id, link);
            let found = self.found(pci, gpu, known_id, slot)?;
            self.gpus.push(found);
        } else if nic.is_some() || class.starts_with(NIC_CLASS) {
            let slot = self.builder.card_slot(parent, bus_id, || link);
            self.read_ports(nic.unwrap_or(pci), slot, known_id)?;
        } else if class.is_empty() {
            self.unidentified += 1;
        }
        Ok(())
    }

    fn read_ports(&mut self, nic: Node<'a, 'a>, slot: VertexId, id: Option<String>) -> Result<()> {
        let mut ports: Vec<_> = children(nic, "net").map(Some).collect();
        if ports.is_empty() {
            ports.push(None);
        }
        for port in ports {
            let found = self.found(nic, port, id.clone(), slot)?;
            self.nics.push(found);
        }
        Ok(())
    }

    fn found(
        &self,
        within: Node<'a, 'a>,
        element: Option<Node<'a, 'a>>,
        bus_id: Option<String>,
        slot: VertexId,
    ) -> Result<Found<'a>> {
        if self.gpus.len() + self.nics.len() == MAX_DEVICES {
            return Err(self.error(within, format!("more than {MAX_DEVICES} GPUs and NICs")));
        }
        let dev = element.map_or(Ok(None), |element| self.number::<i32>(element, "dev"))?;
        Ok(Found {
            element,
            dev: dev.and_then(|dev| dev.try_into().ok()),
            bus_id,
            slot,
            product: within.attribute("device"),
        })
    }

    fn finish(mut self) -> Result<Topology> {
        let (mut gpus, mut nics) = (std::mem::take(&mut self.gpus), std::mem::take(&mut self.nics));
        for devices in [&mut gpus, &mut nics] {
            // Without `dev` numbers, the drivers count in the order of bus ids.
            devices.sort_by_cached_key(|at| (at.dev.is_none(), at.dev, at.bus_id.clone()));
        }
        for found in &gpus {
            self.add_gpu(found)?;
        }
        for index in 0..gpus.len() {
            self.add_nvlinks(index, &gpus)?;
        }
        for (index, found) in nics.iter().enumerate() {
            self.add_nic(index, found)?;
        }
        if self.unidentified > 0 {
            self.builder.note(format!(
                "PCI devices without a class ({}) were left out, since nothing tells whether they \
                 are GPUs or NICs: a dump made with NCCL_TOPO_DUMP_FILE would",
                self.unidentified
            ));
        }
        Ok(self.builder.build())
    }

    fn add_gpu(&mut self, found: &Found) -> Result<()> {
        let mut gpu = TopologyGpu {
            bus_id: found.bus_id.clone(),
            compute_capability: found.product.and_then(capability_of_product),
            ..TopologyGpu::default()
        };
        if let Some(element) = found.element {
            let sm = self.number::<u32>(element, "sm")?;
            gpu.compute_capability = sm.map(|sm| (sm / 10, sm % 10)).or(gpu.compute_capability);
            gpu.gdr = self.number::<u8>(element, "gdr")?.map(|gdr| gdr != 0);
            if let Some(c2c) = children(element, "c2c").next() {
                let links = self.number::<u16>(c2c, "count")?.unwrap_or(1);
                let mb_per_s = self.number::<u32>(c2c, "bw")?.unwrap_or(0);
                let rate = f64::from(links) * f64::from(mb_per_s) * 1e6;
                gpu.c2c_bytes_per_s = (rate > 0.0).then_some(rate);
            }
        }
        self.builder.add_gpu(found.slot, gpu);
        Ok(())
    }

    fn add_nvlinks(&mut self, gpu: usize, gpus: &[Found]) -> Result<()> {
        for nvlink in gpus[gpu].element.iter().flat_map(|&at| children(at, "nvlink")) {
            let count = u32::from(self.number::<u8>(nvlink, "count")?.unwrap_or(1));
            let class = nvlink.attribute("tclass").unwrap_or_default();
            let target = nvlink.attribute("target").map(str::to_ascii_lowercase);
            let peer =
                target.and_then(|id| gpus.iter().position(|at| at.bus_id.as_ref() == Some(&id)));
            match peer {
                _ if class.starts_with(NVSWITCH_CLASS) => {
                    self.builder.gpu_mut(gpu).nvswitch_links += count;
                }
                Some(peer) if peer != gpu => self.builder.set_nvlinks(gpu, peer, count),
                _ => {
                    self.builder.note("NVLinks that lead to no other GPU of the file were left out")
                }
            }
        }
        Ok(())
    }

    fn add_nic(&mut self, index: usize, found: &Found) -> Result<()> {
        let name = found.element.and_then(|net| net.attribute("name"));
        let mut nic = TopologyNic::named(name.map_or_else(|| format!("nic{index}"), str::to_owned));
        nic.bus_id = found.bus_id.clone();
        if let Some(net) = found.element {
            nic.port = self.number::<u8>(net, "port")?.unwrap_or(1).max(1);
            nic.gdr = self.number::<u8>(net, "gdr")?.map(|gdr| gdr != 0);
            let mbit_per_s = self.number::<i32>(net, "speed")?.filter(|&speed| speed > 0);
            nic.gbit_per_s = mbit_per_s.map(|speed| f64::from(speed) / 1e3);
        }
        self.builder.add_nic(found.slot, nic);
        Ok(())
    }

    /// An attribute that is absent or empty is not known; one that is no number is an error.
    fn number<T: FromStr>(&self, element: Node, name: &str) -> Result<Option<T>> {
        let text = element.attribute(name).unwrap_or_default().trim();
        if text.is_empty() {
            return Ok(None);
        }
        text.parse().map(Some).map_err(|_| {
            let tag = element.tag_name().name();
            let reason = format!("{name}={text:?} of <{tag}> is not a whole number in range");
            self.error(element, reason)
        })
    }

    fn error(&self, element: Node, reason: impl Into<String>) -> TopologyError {
        let line = line_of(element.document().input_text(), element.range().start);
        TopologyError::at(self.lines_above + line, reason)
    }
}

/// The generation of a data-centre GPU by its PCI device id, which is all that a skeleton has.
fn capability_of_product(device_id: &str) -> Option<(u32, u32)> {
    match u16::from_str_radix(device_id.strip_prefix("0x")?, 16).ok()? {
        0x1d80..=0x1dff => Some((7, 0)),
        0x2080..=0x20ff => Some((8, 0)),
        0x2300..=0x237f => Some((9, 0)),
        0x2900..=0x29ff => Some((10, 0)),
        _ => None,
    }
}

fn children<'a>(element: Node<'a, 'a>, name: &'static str) -> impl Iterator<Item = Node<'a, 'a>> {
    element.children().filter(move |child| child.has_tag_name(name))
}
