"""The benchmarks that count instructions and launches, on listings that were counted on paper."""

from benchmarks import gpu_code, vmap_launches

LISTING = """
        /*0000*/                   MOV R1, c[0x0][0x28] ;
.L_x_0:
        /*0010*/                   IADD3 R2, R2, 0x1, RZ ;
.L_x_1:
        /*0020*/               @P0 BRA `(.L_x_3) ;
.L_x_2:
        /*0030*/               @P1 BRA `(.L_x_2) ;
.L_x_3:
        /*0040*/                   FADD.FTZ R3, R3, R4 ;
        /*0050*/               @P2 BRA `(.L_x_1) ;
        /*0060*/               @P3 BRA `(.L_x_0) ;
        /*0070*/                   EXIT ;
"""

HLO = """
%test (p: s32[]) -> pred[] {
  ROOT %a = pred[] fusion(%p), kind=kLoop, calls=%compare
}
%plan (p: s32[]) -> s32[] {
  %a = s32[] copy(%p)
  ROOT %b = s32[] fusion(%a), kind=kLoop, calls=%add
}
%step (p: s32[]) -> s32[] {
  %a = s32[] fusion(%p), kind=kLoop, calls=%add
  %b = s32[] bitcast(%a)
  ROOT %c = s32[] while(%b), condition=%test, body=%plan
}
%epoch (p: s32[]) -> s32[] {
  %a = s32[] fusion(%p), kind=kLoop, calls=%add
  ROOT %b = s32[] while(%a), condition=%test, body=%step, config={"known_trip_count":{"n":"9"}}
}
"""


def test_the_step_loop_is_the_longest_inside_the_epoch_loop():
    assert gpu_code.step_instructions(LISTING) == 4


def test_only_a_loop_of_unknown_length_makes_the_host_wait():
    assert vmap_launches.step_in(HLO, 9) == vmap_launches.Step(kernels=3, copies=1, waits=1)
