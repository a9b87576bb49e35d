//! Files that ranks meet through, and mapped ones.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use gdrkit::backend::Errno;
use gdrkit::prelude::*;
use gdrkit_hw::Linux;

#[test]
fn a_published_file_is_private_and_replaces_the_last() {
    let (host, folder) = (Linux::default(), tempfile::tempdir().unwrap());
    let path = folder.path().join("meeting");
    assert_eq!(host.read_file(&path).unwrap(), None);
    host.publish_file(&path, b"a longer first text").unwrap();
    host.publish_file(&path, b"second").unwrap();
    assert_eq!(host.read_file(&path).unwrap().unwrap(), b"second");
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    host.remove_file(&path).unwrap();
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn a_failure_names_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("absent/meeting");
    let error = Linux::default().publish_file(&path, b"").unwrap_err();
    assert!(error.is(Errno::ENOENT), "{error}");
    assert!(error.to_string().contains(path.to_str().unwrap()), "{error}");
}

#[test]
fn a_mapped_file_keeps_its_bytes_and_grows_with_zeros() {
    let (host, file) = (Linux::default(), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, b"abc").unwrap();
    let span = host.map_file(Some(file.path()), 5).unwrap();
    // SAFETY: only this thread uses the mapping.
    unsafe {
        host.write(span.ptr.offset(4), b"e");
        host.free(span).unwrap();
    }
    assert_eq!(fs::read(&file).unwrap(), b"abc\0e");
}
