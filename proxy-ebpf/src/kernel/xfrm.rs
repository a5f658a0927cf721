//! Counting the node's outbound IPsec policies, which no helper tells.

use aya_ebpf::{Global, helpers::generated::bpf_probe_read_kernel};
use proxy_common::KernelLayout;

use super::{Frame, Skb, maps::forget};

/// The agent sets it before loading. With zeros the verifier removes all that reads the kernel.
#[unsafe(no_mangle)]
static KERNEL_LAYOUT: Global<[u32; 3]> = Global::new([0; 3]);

#[inline(always)]
fn layout() -> KernelLayout {
    let [skb_device, device_net, net_ipsec_policies] = KERNEL_LAYOUT.load();
    KernelLayout {
        skb_device,
        device_net,
        net_ipsec_policies,
    }
}

#[inline(always)]
pub fn can_count_policies() -> bool {
    layout().net_ipsec_policies != 0
}

/// Where the kernel keeps the count. It stays there for as long as the node's network namespace does.
#[repr(C)]
pub struct PolicyCount {
    address: usize,
    count: u32,
}

impl PolicyCount {
    #[inline(always)]
    pub fn is_located(&self) -> bool {
        self.address != 0
    }

    #[inline(always)]
    pub fn locate(&mut self, skb: Skb) {
        let layout = layout();
        // The context is the kernel's `sk_buff`. Memory makes a plain number of its address.
        self.address = skb.context() as usize;
        for offset in [layout.skb_device, layout.device_net] {
            forget(self);
            let from = self.address + offset as usize;
            read(&mut self.address, from);
        }
        self.address += layout.net_ipsec_policies as usize;
    }

    /// `None` until a tc program has located it on this CPU.
    #[inline(always)]
    pub fn read(&mut self) -> Option<u32> {
        let from = self.address;
        (from != 0 && read(&mut self.count, from)).then_some(self.count)
    }
}

#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "it is a word at most")]
fn read<T>(into: &mut T, from: usize) -> bool {
    let size = size_of::<T>() as u32;
    // SAFETY: the helper checks the address, and writes `size` bytes or zeros.
    unsafe { bpf_probe_read_kernel(core::ptr::from_mut(into).cast(), size, from as _) == 0 }
}
