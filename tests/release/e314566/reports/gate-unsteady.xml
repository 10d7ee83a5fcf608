<?xml version="1.0" encoding="utf-8"?>
<testsuites>
  <testsuite tests="3" failures="2" errors="0" skipped="1" time="1.503" name="gate">
    <testcase classname="unsteady" name="check:unsteady" time="0.0">
      <skipped message="the rule opts out, with check = false in [gate]">check:unsteady skipped: the rule opts out, with check = false in [gate]</skipped>
    </testcase>
    <testcase classname="unsteady" name="repro:unsteady" time="1.496">
      <failure message="the first stage that diverged is unsteady/random">repro:unsteady FAILED: the first stage that diverged is unsteady/random
  From this build's output, which ran just now, to the second build's:
  random:
    16 of 16 bytes differ, first at offset 0 (0x26 -&gt; 0x10)
    -b'&amp;\xa8\xd4\x07uU\xecR\xbb\x89\xb5|Uo\x13\xc0'
    +b'\x10\x15\xc2\x06J\xae\x93*~\x9e\x18\x1cu\x91S\xe7'</failure>
    </testcase>
    <testcase classname="unsteady" name="validate:unsteady" time="0.007">
      <failure message="unsteady/test failed">validate:unsteady FAILED: unsteady/test failed
  unsteady/test: FAILED
  `sh -c 'echo The card disagrees.; exit 1'` exited with status 1.
  The card disagrees.</failure>
    </testcase>
  </testsuite>
</testsuites>
