# packaging/build stages the files and defines the macros. The scriptlets are spelled out because Debian's rpmbuild
# lacks systemd's macros.
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w3.gzdio

Name: nodeward
Version: %{crate_version}
Release: %{revision}
Summary: %{crate_summary}
License: Apache-2.0
Requires: systemd, dbus, tar, tzdata
Requires(post): systemd
Requires(preun): systemd
Requires(postun): systemd

%description
nodeward finds out what a host has, and runs jobs inside CPU, memory and
process limits that the kernel enforces. Jobs outlive restarts and upgrades.

%install
cp -a %{staged}/. %{buildroot}

%post
systemd-sysusers nodeward.conf
if [ "$1" -eq 1 ]; then
  systemctl --no-reload preset nodeward.service || :
fi
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || :
fi

%preun
if [ "$1" -eq 0 ]; then
  systemctl --no-reload disable nodeward.service || :
  systemctl stop nodeward.service nodeward-executor.service || :
fi

%postun
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || :
  if [ "$1" -ge 1 ]; then
    systemctl try-restart nodeward-executor.service nodeward.service || :
  fi
fi

%files
%dir /etc/nodeward
%config(noreplace) /etc/nodeward/nodeward.toml
%dir /var/lib/nodeward
/usr/bin/nodeward
/usr/lib/systemd/system/*.service
/usr/lib/sysusers.d/nodeward.conf
/usr/share/bash-completion/completions/nodeward
/usr/share/fish/vendor_completions.d/nodeward.fish
/usr/share/zsh/site-functions/_nodeward
%doc /usr/share/doc/nodeward
%doc /usr/share/man/man1/*
