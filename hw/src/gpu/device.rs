//! What a GPU is and can do. None of this needs a context.

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use gdrkit::backend::Result;
use gdrkit::backend::gpu::{GpuInfo, WritesOrdering};

use super::driver::call;
use crate::Errors;
use crate::library::text;

pub(super) struct Device {
    pub(super) raw: sys::CUdevice,
}

impl Device {
    pub(super) fn get(ordinal: i32) -> Result<Self> {
        let mut raw = 0;
        // SAFETY: the pointer is to a live value.
        unsafe { call!(Errors::default(), cuDeviceGet(&mut raw, ordinal))? };
        Ok(Self { raw })
    }

    /// An attribute's value, or 0 where the driver does not know it.
    pub(super) fn attribute(&self, attribute: Attribute) -> u32 {
        let mut value = 0;
        // SAFETY: the pointer is to a live value.
        unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, self.raw) };
        value as u32
    }

    fn has(&self, attribute: Attribute) -> bool {
        self.attribute(attribute) != 0
    }

    /// Whether any library of this process has retained its primary context.
    pub(super) fn is_in_use(&self) -> bool {
        let (mut flags, mut active) = (0, 0);
        // SAFETY: the pointers are to live values.
        unsafe { sys::cuDevicePrimaryCtxGetState(self.raw, &mut flags, &mut active) };
        active != 0
    }

    pub(super) fn info(&self) -> Result<GpuInfo> {
        let errors = Errors::default();
        let (mut name, mut bus_id, mut memory_bytes) = ([0; 256], [0; 32], 0);
        // SAFETY: the lengths are the buffers'.
        unsafe {
            call!(errors, cuDeviceGetName(name.as_mut_ptr(), 256, self.raw))?;
            call!(errors, cuDeviceGetPCIBusId(bus_id.as_mut_ptr(), 32, self.raw))?;
            call!(errors, cuDeviceTotalMem_v2(&mut memory_bytes, self.raw))?;
        }
        let flush_options =
            self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
        let host_flush =
            sys::CUflushGPUDirectRDMAWritesOptions::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST;
        Ok(GpuInfo {
            name: text(&name),
            bus_id: text(&bus_id).to_ascii_lowercase(),
            memory_bytes: memory_bytes as u64,
            compute_capability: (
                self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
            ),
            granularity_bytes: self.granularity_bytes(),
            rdma_supported: self.has(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED),
            dmabuf_supported: self.has(Attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED),
            writes_ordering: match self
                .attribute(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)
            {
                ..100 => WritesOrdering::None,
                100..200 => WritesOrdering::Owner,
                200.. => WritesOrdering::AllGpus,
            },
            // Only a GPU with a coherent link to the CPU, beside its PCIe link, walks the CPU's tables.
            split_path: self
                .has(Attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES),
            can_flush: flush_options & host_flush as u32 != 0,
            can_flush_in_wait: self.has(Attribute::CU_DEVICE_ATTRIBUTE_CAN_FLUSH_REMOTE_WRITES),
        })
    }

    fn granularity_bytes(&self) -> u64 {
        let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        let mut bytes = 0;
        // SAFETY: the pointers are to live values.
        match unsafe {
            sys::cuMemGetAllocationGranularity(&mut bytes, &self.physical_properties(), minimum)
        } {
            CUresult::CUDA_SUCCESS => bytes as u64,
            _ => 0,
        }
    }

    pub(super) fn location(&self) -> sys::CUmemLocation {
        let kind = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        // SAFETY: it is a kind and an id in every CUDA version; only the id's name differs.
        unsafe { std::mem::transmute([kind as i32, self.raw]) }
    }

    /// Physical memory on this GPU, RDMA-capable and exportable where it can be.
    pub(super) fn physical_properties(&self) -> sys::CUmemAllocationProp {
        // SAFETY: zero is a value of every field, and means "none".
        let mut properties: sys::CUmemAllocationProp = unsafe { std::mem::zeroed() };
        properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location = self.location();
        if self.has(Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) {
            properties.requestedHandleTypes =
                sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        }
        let rdma = self.has(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
        properties.allocFlags.gpuDirectRDMACapable = rdma.into();
        properties
    }
}
