//! Telling the server's own user from those whom its user namespace cannot name.
//!
//! The kernel reports each of those as the overflow uid, as user_namespaces(7) describes. A server
//! may have that uid itself, as in a container that runs as `nobody`.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use rustix::process::geteuid;

const USUAL_OVERFLOW_UID: u32 = 65_534;

/// Whether this is our uid, and yet may stand for someone else.
pub fn may_be_mistaken_for_us(user: u32) -> bool {
    static OUR_SHARED_UID: LazyLock<Option<u32>> = LazyLock::new(|| {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let overflow = read("/proc/sys/kernel/overflowuid").trim().parse();
        let overflow = overflow.unwrap_or(USUAL_OVERFLOW_UID);
        let is_shared = geteuid().as_raw() == overflow && !maps_all(&read("/proc/self/uid_map"));
        is_shared.then_some(overflow)
    });
    *OUR_SHARED_UID == Some(user)
}

/// Whether one of our own user's processes holds the socket. By proc_pid_fd(5), the kernel shows no
/// other's descriptors, and it decides that by the real users behind the uids.
pub fn is_held_by_us(inode: u64) -> bool {
    let socket = format!("socket:[{inode}]");
    let entries =
        |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path());
    let mut descriptors = entries("/proc".into()).flat_map(|process| entries(process.join("fd")));
    descriptors.any(|it| fs::read_link(it).is_ok_and(|target| target == Path::new(&socket)))
}

/// Each line ends with the length of a range, and no two ranges overlap.
fn maps_all(uid_map: &str) -> bool {
    let lengths =
        uid_map.lines().filter_map(|it| it.split_whitespace().last()?.parse::<u64>().ok());
    lengths.sum::<u64>() == u64::from(u32::MAX)
}
