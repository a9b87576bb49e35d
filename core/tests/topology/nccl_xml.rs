use gdrkit::topology::{Device, MAX_DEVICES, MAX_TEXT_BYTES, PathType, PcieLink, Topology};
use rstest::rstest;

use crate::{assert_refused, nic_names, nic_paths};

const DUMP: &str = r#"<system version="1">
  <cpu numaid="0" host_hash="0x1">
    <pci busid="0000:10:00.0" class="0x060400" link_speed="16.0 GT/s PCIe" link_width="16">
      <pci busid="0000:12:00.0" class="0x060400" link_speed="16 GT/s" link_width="16">
        <pci busid="0000:1A:00.0" class="0x030200" link_speed="16 GT/s" link_width="8">
          <gpu dev="1" sm="80" rank="1" gdr="1">
            <nvlink target="0000:90:00.0" count="4" tclass="0x030200"/>
          </gpu>
        </pci>
      </pci>
      <pci busid="0000:13:00.0" class="0x020700" link_speed="" link_width="0">
        <nic>
          <net name="mlx5_0" dev="0" speed="200000" port="1" gdr="1"/>
          <net name="mlx5_1" dev="1" speed="-1" port="2" gdr="1"/>
        </nic>
      </pci>
    </pci>
    <nic><net name="eth0" dev="2" speed="25000" port="0" gdr="0"/></nic>
  </cpu>
  <cpu numaid="-1" host_hash="0x1">
    <pci busid="0000:90:00.0" class="0x030200">
      <gpu dev="0" sm="80">
        <nvlink target="0000:1a:00.0" count="4" tclass="0x030200"/>
      </gpu>
    </pci>
  </cpu>
</system>
"#;

#[test]
fn a_dump_gives_devices_links_and_paths() {
    let topology = Topology::parse(DUMP).unwrap();
    assert_eq!(nic_names(&topology), ["mlx5_0", "mlx5_1", "eth0"]);
    assert_eq!(nic_paths(&topology, 0), "SYS SYS SYS");
    assert_eq!(nic_paths(&topology, 1), "PXB PXB PHB");
    assert_eq!(topology.path(Device::Nic(0), Device::Nic(1)), PathType::Pix);
    assert_eq!(topology.path(Device::Gpu(0), Device::Gpu(1)), PathType::Nvl);
    assert_eq!(topology.nvlinks(1, 0), 4);

    let (gpus, nics) = (topology.gpus(), topology.nics());
    assert_eq!(gpus[1].bus_id.as_deref(), Some("0000:1a:00.0"));
    assert_eq!((gpus[0].numa_node, gpus[1].numa_node), (None, Some(0)));
    assert_eq!((nics[0].gbit_per_s, nics[1].gbit_per_s), (Some(200.0), None));
    assert_eq!((nics[1].port, nics[2].port, nics[2].gdr), (2, 1, Some(false)));
    let link = |device| topology.vertices()[topology.slot(device)].link;
    assert_eq!(link(Device::Gpu(1)).to_string(), "16 GT/s x8");
    assert_eq!(link(Device::Nic(0)), PcieLink::default());
}

#[rstest]
#[case::windows(format!("\u{feff}{}", DUMP.replace('\n', "\r\n")))]
#[case::declared(format!("<?xml version=\"1.0\"?>\n<!-- a <system> of ours -->\n{DUMP}"))]
#[case::in_a_log(format!("$ cat <topo.xml\nNCCL INFO a -> b\n{DUMP}$ exit\n"))]
#[case::twice(DUMP.repeat(2))]
#[case::one_line(DUMP.replace('\n', " "))]
#[case::pasted_from_a_page(DUMP.replace("  ", "\u{a0} "))]
#[case::unknown_elements(DUMP.replace("<nic>", "<pcilink target='0'/><nic>"))]
fn a_dump_reads_the_same_however_it_was_saved(#[case] text: String) {
    assert_eq!(Topology::parse(&text), Topology::parse(DUMP));
}

#[test]
fn a_skeleton_knows_devices_by_class_and_counts_them_by_bus_id() {
    let topology = Topology::parse(
        r#"<system><cpu><pci class="0x060400">
             <pci busid="0002:00:00.0" class="0x030200" device="0x20b0"/>
             <pci busid="0102:00:00.0" class="0x020700"/>
           </pci><pci class="0x060400">
             <pci busid="0001:00:00.0" class="0x030200"/>
             <pci busid="0101:00:00.0"><net name="ours"/></pci>
             <pci busid="0201:00:00.0"/>
           </pci></cpu></system>"#,
    )
    .unwrap();
    assert_eq!(nic_names(&topology), ["ours", "nic1"]);
    assert_eq!(nic_paths(&topology, 0), "PIX PHB");
    assert_eq!(topology.gpus()[1].compute_capability, Some((8, 0)));
    assert!(topology.notes()[0].starts_with("PCI devices without a class (1)"));
}

#[test]
fn links_to_nvswitches_add_up() {
    let to_switches = r#"<nvlink target="fffffff:ff:ff.0" count="5" tclass="0x068000"/>"#.repeat(2);
    let topology = Topology::parse(&DUMP.replace("</gpu>", &format!("{to_switches}</gpu>")));
    assert_eq!(topology.unwrap().nvlinks(0, 1), 10);
}

#[test]
fn of_several_machines_only_the_first_is_read() {
    let text = DUMP.replace(r#""-1" host_hash="0x1""#, r#""0" host_hash="0x2""#);
    let topology = Topology::parse(&text).unwrap();
    assert_eq!(topology.gpus().len(), 1);
    assert!(topology.notes()[0].contains("several machines"));
}

#[rstest]
#[case("</gpu>", "</cpu>", "line 10: broken XML")]
#[case(r#"sm="80" rank"#, "sm=80 rank", "line 8: broken XML")]
#[case(r#"speed="200000""#, r#"speed="fast""#, "line 15: speed=\"fast\" of <net> is not")]
#[case("</system>", "", "line 28: the XML ends before </system>")]
#[case(r#"<cpu numaid="0""#, r#"<pci/><cpu numaid="0""#, "line 4: <pci> must be inside a <cpu>")]
#[case("system", "graphs", "found neither NCCL topology XML")]
fn broken_xml_is_refused_with_its_line(
    #[case] good: &str,
    #[case] bad: &str,
    #[case] reason: &str,
) {
    assert_refused(&format!("two lines\nof a log\n{}", DUMP.replace(good, bad)), reason);
}

#[rstest]
#[case::deep("<pci a='/>'>".repeat(100_000), "line 1: elements are nested more than 32 deep")]
#[case::wide("<pci class='0x03'/>".repeat(MAX_DEVICES + 1), "line 1: more than 1024 GPUs and NICs")]
#[case::long(" ".repeat(MAX_TEXT_BYTES), "too large")]
fn past_a_limit_xml_is_refused(#[case] inside: String, #[case] reason: &str) {
    assert_refused(&format!("<system><cpu>{inside}</cpu></system>"), reason);
}

#[test]
fn xml_that_is_cut_anywhere_is_refused() {
    for end in 0..DUMP.trim_end().len() {
        assert!(Topology::parse(&DUMP[..end]).is_err(), "{end}");
    }
}
