"""The Kconfig options that tests may need, and the module that each becomes."""

FEATURE_MODULES: dict[str, str] = {
    "8139CP": "8139cp",
    "BRIDGE": "bridge",
    "DUMMY": "dummy",
    "E1000": "e1000",
    "E1000E": "e1000e",
    "IGB": "igb",
    "INET6_ESP": "esp6",
    "INET6_ESP_OFFLOAD": "esp6_offload",
    "INET_DIAG": "inet_diag",
    "INET_ESP": "esp4",
    "INET_ESP_OFFLOAD": "esp4_offload",
    "INET_TCP_DIAG": "tcp_diag",
    "IPV6": "ipv6",
    "KVM_AMD": "kvm_amd",
    "MACSEC": "macsec",
    "MACVLAN": "macvlan",
    "MACVTAP": "macvtap",
    "NETDEVSIM": "netdevsim",
    "NETFILTER_NETLINK_QUEUE": "nfnetlink_queue",
    "NET_ACT_CSUM": "act_csum",
    "NET_ACT_GACT": "act_gact",
    "NET_ACT_MIRRED": "act_mirred",
    "NET_ACT_PEDIT": "act_pedit",
    "NET_CLS_BASIC": "cls_basic",
    "NET_CLS_FW": "cls_fw",
    "NET_CLS_MATCHALL": "cls_matchall",
    "NET_CLS_U32": "cls_u32",
    "NET_SCH_INGRESS": "sch_ingress",
    "NET_SCH_NETEM": "sch_netem",
    "NET_SCH_PLUG": "sch_plug",
    "NET_SCH_PRIO": "sch_prio",
    "NET_SCH_TBF": "sch_tbf",
    "NFT_CT": "nft_ct",
    "NFT_DUP_IPV4": "nft_dup_ipv4",
    "NFT_DUP_IPV6": "nft_dup_ipv6",
    "NFT_NAT": "nft_nat",
    "NFT_QUEUE": "nft_queue",
    "NF_NAT_FTP": "nf_nat_ftp",
    "NF_TABLES": "nf_tables",
    "OPENVSWITCH": "openvswitch",
    "PACKET": "af_packet",
    "RDS": "rds",
    "RDS_TCP": "rds_tcp",
    "TLS": "tls",
    "TUN": "tun",
    "VETH": "veth",
    "VHOST_NET": "vhost_net",
    "VIRTIO_NET": "virtio_net",
    "VLAN_8021Q": "8021q",
    "VSOCKETS": "vsock",
    "VSOCKETS_LOOPBACK": "vsock_loopback",
    "VXLAN": "vxlan",
    "XFRM_USER": "xfrm_user",
}

BOOT_FEATURES: dict[str, str] = {
    "9P_FS": "9p",
    "NET_9P_VIRTIO": "9pnet_virtio",
    "VIRTIO_CONSOLE": "virtio_console",
    "VIRTIO_PCI": "virtio_pci",
    "UNIX": "unix",
}
"""Without these, and BOOT_OPTIONS, no agent would ever answer."""

BOOT_OPTIONS = ("BLK_DEV_INITRD", "DEVTMPFS", "TMPFS", "PROC_FS", "SYSFS", "INET", "NET_NS")

INDIRECT_MODULES = (
    # The crypto API asks for these by algorithm name, so no module depends on them.
    *("aes", "aes_generic", "ctr", "drbg", "gcm", "ghash_generic", "hmac", "jitterentropy_rng"),
    *("seqiv", "sha3", "sha3_generic", "sha256_generic", "sha512", "sha512_generic"),
    *("crc32c_generic", "crypto_null", "cryptomgr", "md5", "overlay"),
    # So does nftables, for a type of chain and for expressions.
    *("nft_chain_nat", "nft_meta_bridge", "nft_objref"),
)
